"""Whole episodes."""

import secrets
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import gymnasium
from typing_extensions import Unpack

from safevec._adapters.base import WorkerOwner
from safevec._adapters.option_help import PoolOptions, with_options
from safevec._adapters.policy_pickler import encode_job, encode_task
from safevec._errors import BadTypeError, BadValueError
from safevec._options import Options, whole_number
from safevec._public import public
from safevec._supervisor.blueprint import checked_factories
from safevec._supervisor.packing import count_workers
from safevec._supervisor.supervisor import Supervisor
from safevec._tasks.pool import TaskPool
from safevec._transport.messages import Autoreset, Job, Kind, Task, TaskPlan
from safevec._vector.rows import Rows
from safevec._worker.episode import Episode

_Result = TypeVar("_Result")
_FOR_VECTORS = {"copy", "crash_reward", "replay_methods"}


@public
@with_options
class EpisodePool(WorkerOwner):
    """Runs whole episodes in workers, in place of ``Process`` and ``Queue``.

    :param env_fn: builds the environment, once in each worker.
    :param policy: a callable from observation to action, an ``nn.Module``, an object that holds modules,
        an SB3 model, or None for random actions. Each call uses it as it is at that moment.
    :param n_workers: how many processes.
    """

    def __init__(
        self,
        env_fn: Callable[[], gymnasium.Env],
        policy: Any,
        n_workers: int | str | None = "auto",
        **options: Unpack[PoolOptions],
    ) -> None:
        self.policy = policy
        parsed = Options.parse({**options, "n_workers": "auto" if n_workers is None else n_workers})
        if ignored := sorted(options.keys() & _FOR_VECTORS):
            warnings.warn(f"EpisodePool ignores {', '.join(ignored)}: only the vector classes use that.", stacklevel=2)
        if parsed.recordings is not None:
            raise BadValueError(
                "EpisodePool takes no recordings: a task follows from its seed and the policy. Run it again with the "
                "seed that its report or its error gives."
            )
        factories = checked_factories([env_fn]) * (count_workers(parsed) or 1)
        self._next_seed = secrets.randbits(30) if parsed.seed is None else parsed.seed
        unpacked = replace(parsed, n_workers=None)

        def supervise() -> Supervisor:
            self._tasks = TaskPool(factories, unpacked)
            return self._tasks.supervisor

        self._own(supervise, self._start, factories, unpacked)

    def _start(self) -> None:
        descriptions = self._supervisor.build()
        if descriptions[0].kind is not Kind.SINGLE:
            raise descriptions[0].kind.refusal("the factory")
        self._rows = Rows(descriptions, Autoreset.DISABLED)
        self._supervisor.begin_serving(TaskPlan())

    def collect(
        self, n: int, horizon: int | None = None, seed: int | None = None, *, progress: bool = False
    ) -> list[Episode]:
        """``n`` whole episodes of at most ``horizon`` steps. Episode i has the seed ``seed + i``.

        Without a seed, the count goes on from the last call.
        """
        n, horizon = whole_number(0).check("n", n), whole_number(1, None).check("horizon", horizon)
        if not (self.policy is None or callable(self.policy) or hasattr(self.policy, "predict")):
            raise BadTypeError(
                f"collect needs a policy that can be called with an observation, not a {type(self.policy).__name__}. "
                "Give it a __call__ method, or use map with a rollout function of your own."
            )
        return self._run(Job(self.policy, None, horizon), [None] * n, seed, progress)

    def map(
        self,
        fn: Callable[[gymnasium.Env, Any, Any], _Result],
        tasks: Iterable[Any],
        *,
        seed: int | None = None,
        progress: bool = False,
    ) -> list[_Result]:
        """``fn(env, policy, task)`` for each task, in order. The global generators are seeded as in ``collect``."""
        if not callable(fn):
            raise BadTypeError(f"fn must be a function of (env, policy, task), not {fn!r:.80}.")
        arguments = [encode_task(number, task) for number, task in enumerate(tasks)]
        return self._run(Job(self.policy, fn, None), arguments, seed, progress)

    def close(self) -> None:
        self._shut_down()

    def _run(self, job: Job, arguments: list[Any], seed: int | None, progress: bool) -> list[Any]:
        self._supervisor.require_open("run episodes")
        first = self._next_seed if seed is None else whole_number(0).check("seed", seed)
        encoded = encode_job(job)
        self._next_seed = first + len(arguments)
        tasks = [Task(number, first + number, 0, argument) for number, argument in enumerate(arguments)]
        if not progress:
            return self._tasks.run(encoded, tasks)
        from tqdm.auto import tqdm

        with tqdm(total=len(tasks), unit="episode" if job.function is None else "task") as bar:
            return self._tasks.run(encoded, tasks, lambda done: bar.update(done - bar.n))
