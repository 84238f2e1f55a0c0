"""``on_nan``, ``name``, ``stats`` and ``breakpoint()``."""

import dataclasses
import functools
import itertools
import json

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure

from safevec import CrashCallback, CrashLoopError, EpisodePool, SafeEnv, SafeSubprocVecEnv, SafeVectorEnv
from tests.envs import Counter, Fault
from tests.kinds.envs import batch_of
from tests.processes import kill_and_wait
from tests.resuming.envs import Walk
from tests.support import run_script
from tests.worker.envs import diverging


@pytest.mark.parametrize(
    ("where", "words"), [("few", r"observation\['few'\]"), ("many", "'many'"), ("reward", "reward")]
)
def test_a_nan_warns_once_and_passes(where, words):
    with SafeVectorEnv([functools.partial(diverging, where)] * 2, n_workers=1, name="eval") as envs:
        envs.reset()
        envs.step([0, 0])
        with pytest.warns(match=f"eval: environment 1: its .*{words}") as caught:
            (observations, rewards, *_), _ = envs.step([0, 1]), envs.step([1, 1])
    assert len(caught) == 1 and np.isnan(observations.get(where, rewards)[1]).any()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("where", "ends"), [("few", False), ("many", True), ("reward", True)])
def test_a_nan_as_a_crash_never_reaches_the_learner(where, ends, batched):
    one = functools.partial(diverging, where, ends)
    factories = [functools.partial(batch_of, one, 1, "SameStep") if batched else one] * 2
    with SafeVectorEnv(factories, autoreset_mode="SameStep", on_nan="crash", spares=0) as envs:
        envs.reset()
        result = envs.step(np.array([0, 1]))
    assert result[3].tolist() == [False, True] and "nan" not in repr(result)
    assert "NaN" in envs.crashes[0].cause and envs.crashes[0].env == 1


@pytest.mark.filterwarnings("error:.*NaN")
def test_nans_in_resets_vectors_and_pools_and_none_when_ignored():
    with SafeEnv(functools.partial(diverging, "few"), on_nan="ignore") as env:
        assert env.reset() and np.isnan(env.step(1)[0]["few"][1])
    with SafeEnv(functools.partial(diverging, "vector"), on_nan="crash") as env:
        assert env.reset() and env.step(1)[3]
    options = {"on_nan": "crash", "max_consecutive_restarts": 0}
    with SafeEnv(functools.partial(diverging, "few", in_reset=True), **options) as env:
        pytest.raises(CrashLoopError, env.reset).match("during reset: NaNError")
    with EpisodePool(functools.partial(diverging, "reward", True), lambda _: 1, 1, **options) as pool:
        pytest.raises(CrashLoopError, pool.collect, 1).match("reward holds NaN")


def test_stats_count_real_steps_through_a_crash():
    with SafeVectorEnv([Walk, Walk, functools.partial(Walk, pause=0.01)], n_workers=2, spares=0) as envs:
        envs.reset()
        [envs.step([0] * 3) for _ in range(10)]  # the eighth is a reset
        envs.step([0], env_ids=[1])
        kill_and_wait(envs.pids[2])
        [envs.step([0] * 3) for _ in range(3)]
        stats = envs.stats()
    assert [(each.steps, each.episodes) for each in stats] == [(12, 1), (13, 1), (10, 1)]
    assert stats[2].step_seconds >= 0.01 and all(each.step_seconds > 0 < each.reset_seconds for each in stats)
    assert stats[0].memory == stats[1].memory > 10**7
    pytest.raises(dataclasses.FrozenInstanceError, setattr, stats[0], "steps", 0)
    with EpisodePool(Walk, None, 1) as pool:
        pool.collect(3)
        assert [(each.steps, each.episodes) for each in pool.stats()] == [(21, 3)]


@pytest.mark.parametrize("name", ["train", "a name that is longer than the terminal's table allows"])
def test_the_name_is_in_reports_logs_and_the_callbacks_keys(name, tmp_path, caplog, one_torch_thread):
    factories = [functools.partial(Walk, pause=0.005), functools.partial(Walk)]
    with SafeSubprocVecEnv(factories, name=name, crash_log=tmp_path / "log") as venv:
        model = PPO("MlpPolicy", venv, n_steps=8, batch_size=16, n_epochs=1)
        model.set_logger(configure(str(tmp_path), ["stdout", "json"]))
        kill_and_wait(venv.pids[1])
        model.learn(16, CrashCallback())
    logged = {
        key.removeprefix(f"safevec/{name}/"): own
        for key, own in json.loads((tmp_path / "progress.json").read_text()).items()
    }
    assert (logged["crashes"], logged["slowest_env"]) == (1, 0) and logged["slowest_step_seconds"] >= 0.005
    assert 0 < logged["wait_share"] <= 1 and logged["largest_memory"] > 10**7
    assert (
        f"{name}: environment 1 crashed" in caplog.text and json.loads((tmp_path / "log").read_text())["name"] == name
    )
    with SafeEnv(functools.partial(Counter, Fault("bug", "reset", envs=(0,))), name=name) as env:
        assert f"environment 0 of {name}" in str(pytest.raises(KeyError, env.reset).value.__cause__)


def test_breakpoints_take_turns_on_the_trainers_terminal_with_no_time_out(tmp_path):
    script = """
        from safevec import SafeVectorEnv, env_context
        from tests.resuming.envs import Walk

        class Stops(Walk):
            def step(self, action):
                me = env_context().index
                breakpoint()
                action += 1
                return super().step(action)

        with SafeVectorEnv([Stops] * 2, step_timeout=0.5) as envs:
            envs.reset()
            levels = envs.step([0, 0])[0][:, 2]
            envs.step([0, 0])  # with nothing left to read
            print("levels", sorted(levels.tolist()), len(envs.crashes))
    """
    session = "p f'I am {me}'\n!import time; time.sleep(1)\nnext\np f'I am {me}'\n!self.level = LEVEL\n"
    typed = session.replace("LEVEL", "3") + "continue\n" + session.replace("LEVEL", "4") + "next\nnext\n"
    output = run_script(tmp_path, script, input=typed).stdout
    speakers = [line[-2] for line in output.splitlines() if "'I am" in line]
    assert sorted(len(list(run)) for _, run in itertools.groupby(speakers)) == [2, 2]
    assert "levels [3.0, 4.0] 0" in output
