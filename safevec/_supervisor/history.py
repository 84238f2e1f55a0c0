"""What the trainer remembers of each environment from one process to the next.

That is its seeds, its port, its crashes and its settings. Its episode is the business of ``_replay/recovery.py``.
"""

import secrets
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safevec._backends.interface import Death
from safevec._options import Options, whole_number
from safevec._reports.faults import Fault
from safevec._reports.report import name_envs
from safevec._reports.reporter import Reporter
from safevec._supervisor import policy
from safevec._supervisor.workload import Aftermath, End
from safevec._transport import tallies
from safevec._transport.messages import Began, Changed, Identity, Phase, Rendered, Stable, WrapperState

_RENDER_CRASHES_TOLERATED = 2


@dataclass(slots=True)
class Seeds:
    """An environment's seed, and what the next one is derived from."""

    base: int  # This is the latest seed that the user gave, or else entropy.
    current: int | None
    replaced: int = 0  # So many new seeds have been derived, after crashes and recycles.


@dataclass(slots=True)
class Crashes:
    """How an environment's processes have ended."""

    restarts: int = 0
    in_a_row: int = 0
    in_render: int = 0  # These are in a row too.
    crashed_reset: int = 0  # This is the latest request for a reset that crashed.
    # The last process crashed, or left for a checkpoint's load. It was not recycled.
    ended_abruptly: bool = False

    @property
    def renders(self) -> bool:
        """Whether ``render`` is still called. It is turned off if it keeps crashing."""
        return self.in_render < _RENDER_CRASHES_TOLERATED


@dataclass(slots=True)
class Kept:
    """What a rebuilt environment is given, whether or not its episode goes on."""

    settings: dict[Any, bytes] = field(default_factory=dict)  # These are encoded calls, in the order of their last use.
    not_replayed: set[str] = field(default_factory=set)  # These other methods may have changed it.
    wrapper_state: bytes | None = None
    episode_count: int = 0  # This is the count of its ``RecordEpisodeStatistics``.
    was_loaded: bool = False  # If so, the settings came from a checkpoint.

    def note_change(self, change: Changed) -> None:
        """Remember a call that has changed the environment."""
        if change.call is None:
            self.not_replayed.add(change.name)
        else:
            self.settings.pop(change.key, None)
            self.settings[change.key] = change.call


@dataclass(slots=True, eq=False)
class EnvHistory:
    """All that is remembered of one environment."""

    index: int
    seeds: Seeds
    port_search_start: int
    port: int | None = None
    crashes: Crashes = field(default_factory=Crashes)
    kept: Kept = field(default_factory=Kept)
    had_reset_options: bool = False
    ended_processes: int = 0
    recycling_counts_from: int = 0  # It had finished so many episodes when it last started anew.


class History:
    """The histories of all environments. ``totals`` are the shared tallies."""

    def __init__(self, totals: np.ndarray, options: Options, reporter: Reporter) -> None:
        self.totals = totals
        self._users_options = weakref.ref(options)  # ``restart_seed`` may refer back to the environments.
        self._reporter = reporter
        self._base_port = options.base_port
        self._ports_per_env = options.ports_per_env
        self._first_spare_port = options.base_port + len(totals) * options.ports_per_env
        self._latest_port = 0
        self._beginnings: dict[int, list[int]] = {}
        entropy = secrets.randbits(64)
        self.envs = []
        for index in range(len(totals)):
            seed = None if options.seed is None else options.seed + index
            seeds = Seeds(entropy if seed is None else seed, seed)
            self.envs.append(EnvHistory(index, seeds, options.base_port + index * options.ports_per_env))

    def release(self) -> None:
        """Let go of the shared memory."""
        self.totals = self.totals.copy()

    def of(self, envs: range) -> list[EnvHistory]:
        """Return the histories of one worker's environments."""
        return self.envs[envs.start : envs.stop]

    def identity(self, index: int, handover: Any) -> Identity:
        """Return what a new process is told of this environment."""
        env = self.envs[index]
        return Identity(
            env=index,
            seed=env.seeds.current,
            restarts=env.crashes.restarts,
            port_search_start=env.port_search_start,
            previous_port=env.port,
            wrapper_state=env.kept.wrapper_state,
            settings=tuple(env.kept.settings.values()),
            crashed_reset=env.crashes.crashed_reset,
            render_crashes=env.crashes.in_render,
            renders=env.crashes.renders,
            episode_count=env.kept.episode_count,
            episodes_towards_recycling=self.episodes_towards_recycling(index),
            was_loaded=env.kept.was_loaded,
            handover=handover,
        )

    def episodes_towards_recycling(self, index: int) -> int:
        """Return how many episodes count towards ``recycle_after``. The count goes on through a resume."""
        return self._episodes(index) - self.envs[index].recycling_counts_from

    def _episodes(self, index: int) -> int:
        return int(self.totals[index, tallies.EPISODES])

    # What happens while a process lives

    def note_seed(self, index: int, seed: int) -> None:
        """Remember a seed that the user gave to a reset."""
        seeds = self.envs[index].seeds
        seeds.base = seed
        seeds.current = seed

    def note_reset_options(self, index: int) -> None:
        """Remember that the user gave options to a reset."""
        self.envs[index].had_reset_options = True

    def load(self, index: int, seeds: Seeds, kept: Kept, episodes_towards_recycling: int) -> None:
        """Take on what a checkpoint has of this environment."""
        env = self.envs[index]
        env.seeds = seeds
        env.kept = kept
        env.recycling_counts_from = self._episodes(index) - episodes_towards_recycling

    def on_message(self, message: Any) -> None:
        """Remember what a worker has said, if it belongs here."""
        match message:
            case Stable(env):
                self.envs[env].crashes.in_a_row = 0
            case Rendered(env):
                self.envs[env].crashes.in_render = 0
            case Began(env, checksums):
                self._compare_beginnings(env, checksums)
            case WrapperState(env, encoded):
                self.envs[env].kept.wrapper_state = encoded
            case Changed():
                for env in message.envs:
                    self.envs[env].kept.note_change(message)

    def _compare_beginnings(self, env: int, checksums: list[int]) -> None:
        for other, theirs in self._beginnings.items():
            if other != env and checksums[: len(theirs)] == theirs[: len(checksums)]:
                self._reporter.warn_once(
                    "same beginnings",
                    f"the batches of environments {min(env, other)} and {max(env, other)} start with the very same "
                    "random observations, so they are copies of each other. A simulator such as EnvPool takes its "
                    "seed when it is made: derive one from env_context() in the factory.",
                )
        self._beginnings[env] = checksums

    # What happens when a process ends

    def count_crash(self, envs: range, fault: Fault, aftermath: Aftermath) -> int:
        """Charge the crash to its suspects, and return the most crashes in a row that one of them has had."""
        suspects = [self.envs[index] for index in fault.suspects(envs)]
        for env in suspects:
            if not aftermath.is_repeat:
                env.crashes.in_a_row += 1
            if fault.phase is Phase.RESET and env.index not in aftermath.resuming:
                env.crashes.crashed_reset = fault.request
            elif fault.phase is Phase.RENDER:
                self._count_render_crash(env)
        return max(env.crashes.in_a_row for env in suspects)

    def _count_render_crash(self, env: EnvHistory) -> None:
        env.crashes.in_render += 1
        if not env.crashes.renders:
            self._reporter.warn_once(
                f"render {env.index}",
                f"environment {env.index} crashed in render twice in a row, so its rendering is turned off. "
                "Training goes on; the crash reports say why it crashed.",
            )

    def renew(self, end: End, aftermath: Aftermath) -> None:
        """Choose new ports for the next process, and new seeds where an episode does not go on."""
        if aftermath.is_recycle:
            self._warn_of_lost_settings(end.envs)
        self._warn_of_lost_options([index for index in end.envs if index not in aftermath.resuming])
        for env, count in zip(self.of(end.envs), end.death.episodes, strict=False):
            env.kept.episode_count = max(env.kept.episode_count, count)
        self._latest_port = max([self._latest_port, *end.death.ports])
        for env, port in zip(self.of(end.envs), ports_of(end.envs, end.death.ports), strict=True):
            env.ended_processes += 1
            env.crashes.ended_abruptly = not aftermath.is_recycle
            if end.fault is not None:
                env.crashes.restarts += 1
            if env.index not in aftermath.keep_seeds:
                env.seeds.replaced += 1
                env.seeds.current = self.restart_seed(env.seeds.base, env.index, env.seeds.replaced)
                env.recycling_counts_from = self._episodes(env.index)
            env.port = port or env.port
            self._latest_port = policy.next_port_search(
                self._latest_port, self._base_port, self._first_spare_port, self._ports_per_env
            )
            env.port_search_start = self._latest_port

    def _warn_of_lost_settings(self, envs: range) -> None:
        for name in sorted({name for env in self.of(envs) for name in env.kept.not_replayed}):
            self._reporter.warn_once(
                f"recycled {name}",
                f"{name_envs(envs)} was recycled, and whatever the method {name!r} had set there is lost. "
                f"If it sets something, such as a curriculum's level, pass replay_methods=[{name!r}].",
            )

    def _warn_of_lost_options(self, starting_anew: list[int]) -> None:
        for index in starting_anew:
            if self.envs[index].had_reset_options:
                self._reporter.warn_once(
                    "reset options",
                    f"environment {index} was built again, and does not get the options of its earlier resets. If it "
                    "keeps one for later episodes, such as a level, give it that with set_attr, which is repeated.",
                )

    def restart_seed(self, base: int, index: int, count: int) -> int | None:
        """Return the seed that an environment or a task gets when its seed is replaced for the ``count``-th time."""
        choose = getattr(self._users_options(), "restart_seed", None)
        if choose is None:
            return policy.derive_seed(base, index, count)
        return whole_number(0, None).check("the result of restart_seed", choose(index, count))

    def facts_for_report(self, envs: range, death: Death) -> dict[str, Any]:
        """Return the fields of a crash report that come from the history."""
        not_replayed = {name for env in self.of(envs) for name in env.kept.not_replayed}
        return {
            "old_seeds": self.seeds_of(envs),
            "old_ports": ports_of(envs, death.ports),
            "not_replayed": tuple(sorted(not_replayed)),
        }

    def seeds_of(self, envs: range) -> tuple[int | None, ...]:
        """Return the current seed of each."""
        return tuple(env.seeds.current for env in self.of(envs))


def ports_of(envs: range, leased: Sequence[int]) -> tuple[int | None, ...]:
    """Return a port for each environment, or None where it has leased none. ``leased`` may be of another length."""
    padded = [*leased, *[0] * len(envs)]
    return tuple(port or None for port in padded[: len(envs)])
