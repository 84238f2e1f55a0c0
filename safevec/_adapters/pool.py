"""``EpisodePool``: whole episodes and tasks, in place of ``Process`` and ``Queue``."""

import numbers
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from typing import Any, Literal, TypeVar, overload

from typing_extensions import Unpack

from safevec._adapters.base import WorkerOwner
from safevec._errors import BadTypeError, BadValueError
from safevec._options import Options, PoolOptions, one_of, whole_number, with_options
from safevec._pool.dispatcher import PoolEngine
from safevec._pool.policy_pickler import encode_job, encode_task
from safevec._pool.results import Episode, TaskFailure
from safevec._pool.tasks import Job, Task
from safevec._public import public
from safevec._reports.report import CrashLoopError
from safevec._supervisor.blueprint import checked_factories
from safevec._supervisor.packing import count_workers

_Result = TypeVar("_Result")
_FOR_VECTORS = {"copy", "crash_reward", "replay_methods"}
Seeds = int | Sequence[int] | None
ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
Errors = Literal["raise", "return"]


@public
@with_options
class EpisodePool(WorkerOwner):
    """Runs whole episodes or other tasks in workers, in place of ``Process`` and ``Queue``.

    :param env_fn: builds the environment, once in each worker. For ``map`` and ``as_completed`` it may return any
        object.
    :param policy: a callable from observation to action, an ``nn.Module``, an object that holds modules,
        an SB3 model, or None for random actions. Each call uses it as it is at that moment.
    :param n_workers: how many processes there are.
    """

    def __init__(
        self,
        env_fn: Callable[[], Any],
        policy: Any = None,
        n_workers: int | str | None = "auto",
        **options: Unpack[PoolOptions],
    ) -> None:
        self.policy = policy
        checked = Options({**options, "n_workers": "auto" if n_workers is None else n_workers})
        if ignored := sorted(options.keys() & _FOR_VECTORS):
            warnings.warn(f"EpisodePool ignores {', '.join(ignored)}: only the vector classes use that.", stacklevel=2)
        if checked.recordings is not None:
            raise BadValueError(
                "EpisodePool takes no recordings: a task follows from its seed and the policy. Run it again with the "
                "seed that its report or its error gives."
            )
        factories = checked_factories([env_fn]) * (count_workers(checked) or 1)
        self._next_seed = secrets.randbits(30) if checked.seed is None else checked.seed
        self._engine = PoolEngine(factories, checked.replace(n_workers=None))
        super().__init__(self._engine)

    @overload
    def collect(
        self,
        n: int | None = None,
        horizon: int | None = None,
        seed: Seeds = None,
        *,
        options: ResetOptions = None,
        infos: bool = False,
        errors: Literal["raise"] = "raise",
        progress: bool = False,
    ) -> list[Episode]: ...

    @overload
    def collect(
        self,
        n: int | None = None,
        horizon: int | None = None,
        seed: Seeds = None,
        *,
        options: ResetOptions = None,
        infos: bool = False,
        errors: Errors,
        progress: bool = False,
    ) -> list[Episode | TaskFailure]: ...

    def collect(
        self,
        n: int | None = None,
        horizon: int | None = None,
        seed: Seeds = None,
        *,
        options: ResetOptions = None,
        infos: bool = False,
        errors: Errors = "raise",
        progress: bool = False,
    ) -> list[Any]:
        """Play ``n`` whole episodes of at most ``horizon`` steps, and return them in order.

        :param seed: with an integer, episode i gets ``seed + i``, and with None the count goes on from the last call.
            A list has a seed for each episode, which is never replaced, and then ``n`` may be left out.
        :param options: one dict for every episode's ``reset``, or a list with a dict for each.
        :param infos: whether to keep the info of every step, and not only of the last.
        :param errors: with "return", an episode that raises or keeps crashing gives a ``TaskFailure`` in its place.
        :param progress: whether to show a progress bar.
        """
        self._supervisor.require_open("run episodes")
        self._engine.description.require_single("the factory")
        if not (self.policy is None or callable(self.policy) or hasattr(self.policy, "predict")):
            raise BadTypeError(
                f"collect needs a policy that can be called with an observation, not a {type(self.policy).__name__}. "
                "Give it a __call__ method, or use map with a rollout function of your own."
            )
        job = Job(self.policy, None, whole_number(1, None).check("horizon", horizon), bool(infos))
        arguments = _encode_options(options, _count_episodes(n, seed, options))
        return self._in_order(job, arguments, seed, errors, progress)

    def map(
        self,
        fn: Callable[[Any, Any, Any], _Result],
        tasks: Iterable[Any],
        *,
        seed: Seeds = None,
        errors: Errors = "raise",
        progress: bool = False,
    ) -> list[_Result]:
        """Return ``fn(env, policy, task)`` for each task, in order. The keywords are those of ``collect``.

        Each task's seed goes to the global generators, and to ``env_context().seed``.
        """
        job = self._job_of(fn)
        arguments = [encode_task(number, task) for number, task in enumerate(tasks)]
        return self._in_order(job, arguments, seed, errors, progress)

    def as_completed(
        self,
        fn: Callable[[Any, Any, Any], _Result],
        tasks: Iterable[Any],
        *,
        seed: Seeds = None,
        errors: Errors = "raise",
        progress: bool = False,
    ) -> Iterator[tuple[int, _Result]]:
        """Do as ``map`` does, but yield each task's index and result as soon as it is finished.

        ``tasks`` is read only a little ahead of the workers. Leaving the loop early cancels the remaining tasks.
        """
        arguments = (encode_task(number, task) for number, task in enumerate(tasks))
        count = len(tasks) if isinstance(tasks, Sized) else None
        return self._start(self._job_of(fn), arguments, count, seed, errors, progress)

    def _job_of(self, fn: Any) -> Job:
        if not callable(fn):
            raise BadTypeError(f"fn must be a function of (env, policy, task), not {fn!r:.80}.")
        return Job(self.policy, fn)

    def _in_order(
        self, job: Job, arguments: Sequence[bytes | None], seed: Seeds, errors: str, progress: bool
    ) -> list[Any]:
        results: dict[int, Any] = {}
        try:
            with closing(self._start(job, arguments, len(arguments), seed, errors, progress)) as finished:
                results.update(finished)
        except CrashLoopError as error:
            error.results = dict(sorted(results.items()))
            raise
        return [results[number] for number in range(len(arguments))]

    def _start(
        self, job: Job, arguments: Iterable[bytes | None], count: int | None, seed: Seeds, errors: str, progress: bool
    ) -> Any:
        """Check the arguments and pickle the policy now, and return a generator that runs the tasks."""
        self._supervisor.require_open("run episodes")
        returns_errors = one_of("raise", "return").check("errors", errors) == "return"
        listed = _listed_seeds(seed, count)
        first = self._next_seed if seed is None or listed is not None else whole_number(0).check("seed", seed)
        encoded = encode_job(job)
        if listed is None:
            self._next_seed = first + (count or 0)
        results = self._engine.dispatcher.run(encoded, self._tasks(arguments, first, listed), returns_errors)
        return (
            _with_progress_bar(results, count, "episode" if job.function is None else "task") if progress else results
        )

    def _tasks(self, arguments: Iterable[bytes | None], first_seed: int, listed: list[int] | None) -> Iterator[Task]:
        for number, argument in enumerate(arguments):
            if listed is None:
                self._next_seed = max(self._next_seed, first_seed + number + 1)
                yield Task(number, first_seed + number, argument)
            elif number < len(listed):
                yield Task(number, listed[number], argument, keeps_seed=True)
            else:
                raise BadValueError(f"there are more tasks than the {len(listed)} listed seeds. List one for each.")


def _is_list(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | Mapping) and getattr(value, "ndim", 1) > 0


def _count_episodes(n: int | None, seed: Any, options: Any) -> int:
    if n is not None:
        return whole_number(0).check("n", n)
    for given in (seed, options):
        if _is_list(given):
            return len(given)
    raise BadTypeError("collect needs n, the number of episodes, unless seed or options is a list with one for each.")


def _listed_seeds(seed: Any, count: int | None) -> list[int] | None:
    if seed is None or isinstance(seed, numbers.Integral) or not _is_list(seed):
        return None
    if count is not None and len(seed) != count:
        raise BadValueError(f"seed lists {len(seed)} seeds for {count} tasks. List one for each.")
    return [whole_number(0).check(f"seed[{number}]", each) for number, each in enumerate(seed)]


def _encode_options(options: Any, count: int) -> list[bytes | None]:
    if options is None or isinstance(options, Mapping):
        return [None if options is None else encode_task(0, options)] * count
    if not _is_list(options) or not all(each is None or isinstance(each, Mapping) for each in options):
        raise BadTypeError(f"options must be a dict, or a list with a dict for each episode, not {options!r:.80}.")
    if len(options) != count:
        raise BadValueError(f"options lists {len(options)} dicts for {count} episodes. List one for each.")
    return [None if each is None else encode_task(number, each) for number, each in enumerate(options)]


def _with_progress_bar(results: Any, count: int | None, unit: str) -> Iterator[tuple[int, Any]]:
    from tqdm.auto import tqdm

    with closing(results), tqdm(total=count, unit=unit) as bar:
        for result in results:
            bar.update()
            yield result
