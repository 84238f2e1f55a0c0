"""A sweep is told if a parameter is suggested only in a worker."""

import gymnasium
import pytest

from safevec import SafeVectorEnv

pytestmark = pytest.mark.simulators


@pytest.mark.parametrize("trainer_asks_first", [False, True])
def test_a_parameter_that_only_a_factory_asks_for_gets_a_warning(recwarn, trainer_asks_first):
    import optuna

    trial = optuna.create_study().ask()

    def make():
        return gymnasium.make("Pendulum-v1", g=trial.suggest_float("gravity", 1, 10))

    if trainer_asks_first:
        trial.suggest_float("gravity", 1, 10)
    SafeVectorEnv([make] * 2, spares=0).close()
    warned = [each for each in recwarn if "copy of an Optuna trial for 'gravity'" in str(each.message)]
    assert len(warned) == (0 if trainer_asks_first else 1)
