"""What is remembered of each environment from one life to the next, and the crash report that is drawn from it."""

import secrets
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from safevec._backends.interface import Death
from safevec._options import Options, whole_number
from safevec._reports.faults import Fault
from safevec._reports.hints import hint_for
from safevec._reports.report import CrashReport, name_envs
from safevec._reports.reporter import Reporter
from safevec._supervisor import policy
from safevec._transport import tallies
from safevec._transport.journal import Journal, NotRepeatableError
from safevec._transport.messages import (
    Began,
    Changed,
    Identity,
    Loaded,
    MonitorSizes,
    Phase,
    Rendered,
    Stable,
    WrapperState,
)
from safevec._transport.recording import Recording

_LONGEST_CAUSE = 2000
_LONGEST_STACK = 32_000
_RENDER_CRASHES_TOLERATED = 2


@dataclass(eq=False, slots=True)
class EnvHistory:
    index: int
    base_seed: int  # the latest explicit seed, or entropy
    seed: int | None
    port_search_start: int
    port: int | None = None
    lives: int = 0
    new_seeds: int = 0  # for crashes and recycles
    seed_is_unused: bool = False  # a checkpoint's
    episodes_before_life: int = 0  # as its tally has them
    episodes_of_life: int = 0
    restarts: int = 0
    crashed: bool = False  # how the last life ended
    crashes_in_a_row: int = 0
    render_crashes: int = 0  # in a row
    crashed_reset: int = 0
    wrapper_state: bytes | None = None
    replays: dict[Any, bytes] = field(default_factory=dict)
    not_replayed: dict[str, bool] = field(default_factory=dict)  # by name, whether it was called with arguments
    episodes: int = 0
    earlier_replays: tuple[int, list[bytes]] = (0, [])  # the first call of an episode to change them, and as they were
    # Resuming.
    recording: Recording | None = None  # for the latest life to play
    why_not: str | None = None
    attempts: list[int] = field(default_factory=list)  # the step of each crash that it has not yet got past
    steps_blamed: list[int] = field(default_factory=list)  # those of them in which it was running
    differences: int = 0
    loaded: Loaded | None = None
    loaded_at: int = 0
    monitor_sizes_at_load: list[int] | None = None

    @property
    def renders(self) -> bool:
        return self.render_crashes < _RENDER_CRASHES_TOLERATED

    def identity(self) -> Identity:
        return Identity(
            self.index,
            self.seed,
            self.restarts,
            self.port_search_start,
            self.port,
            self.wrapper_state,
            list(self.replays.values()),
            self.crashed_reset,
            self.render_crashes,
            self.renders,
            self.episodes,
            self.recording,
            self.loaded,
            self.monitor_sizes_at_load,
            self.episodes_of_life,
        )


class Saved(NamedTuple):
    """One environment in a checkpoint."""

    recording: tuple[Any, ...] | None
    why_not: str | None
    results: bytes
    wrapper_state: bytes | None
    replays: list[tuple[Any, bytes]]
    seeds: tuple[int, int | None]
    new_seeds: int
    was_cut: bool  # by a crash or a recycle, so that its next episode starts from its seed
    episodes: int
    episodes_of_life: int


class History:
    def __init__(self, tallied: np.ndarray, options: Options, reporter: Reporter) -> None:
        self._tallies, count = tallied, len(tallied)
        self._given, self._reporter = weakref.ref(options), reporter
        self._base_port, self._ports_per_env = options.base_port, options.ports_per_env
        entropy = secrets.randbits(64)
        self.envs = []
        for index in range(count):
            seed = None if options.seed is None else options.seed + index
            port = options.base_port + index * options.ports_per_env
            self.envs.append(EnvHistory(index, entropy if seed is None else seed, seed, port))
        self._first_spare_port = options.base_port + count * options.ports_per_env
        self._latest_port = 0
        self.journal: Journal | None = None  # once they are being stepped
        self._beginnings: dict[int, list[int]] = {}

    def release(self) -> None:
        """Of the shared memory."""
        self._tallies = self._tallies.copy()

    def of(self, envs: range) -> list[EnvHistory]:
        return self.envs[envs.start : envs.stop]

    def suspects(self, envs: range, fault: Fault) -> list[EnvHistory]:
        """The environment that was running, or all if none was."""
        return self.of(envs) if fault.position is None else [self.envs[envs[fault.position]]]

    def recording(self, env: int) -> Recording:
        if self.journal is None:
            raise NotRepeatableError("it had not been reset")
        (changed_at, earlier), own = self.envs[env].earlier_replays, self.envs[env]
        unchanged = not 0 < self.journal.began_at(env) < changed_at
        return self.journal.recording(env, list(own.replays.values()) if unchanged else earlier)

    def save(self, index: int, results: bytes) -> Saved:
        env, recording, why_not = self.envs[index], None, None
        try:
            recording = self.recording(index).plain()
        except NotRepeatableError as error:
            why_not = str(error)
        replays, seeds = list(env.replays.items()), (env.base_seed, env.seed)
        was_cut = self.journal is None or not self.journal.began_at(index)
        counts = env.new_seeds, was_cut, env.episodes, self._finished(env) - env.episodes_before_life
        return Saved(recording, why_not, results, env.wrapper_state, replays, seeds, *counts)

    def _finished(self, env: EnvHistory) -> int:
        return int(self._tallies[env.index, tallies.EPISODES])

    def load(self, checkpoint: Sequence[Saved], word: int) -> None:
        """The next lives are built from this."""
        assert self.journal is not None
        for env, saved in zip(self.envs, checkpoint, strict=True):
            env.loaded, env.loaded_at, env.why_not = Loaded(saved.results, saved.wrapper_state), word, None
            (env.base_seed, env.seed), env.replays, env.not_replayed = saved.seeds, dict(saved.replays), {}
            env.new_seeds, env.seed_is_unused, env.monitor_sizes_at_load = saved.new_seeds, saved.was_cut, None
            env.episodes, env.episodes_before_life = saved.episodes, self._finished(env) - saved.episodes_of_life
            if saved.recording is None:
                self.journal.forget(env.index, saved.why_not or "")
            else:
                self.journal.adopt(env.index, Recording(*saved.recording), word)

    def note_seed(self, env: int, seed: int) -> None:
        self.envs[env].base_seed = self.envs[env].seed = seed

    def note(self, message: Stable | Rendered | Began | MonitorSizes | WrapperState | Changed) -> None:
        match message:
            case Stable(env):
                self.envs[env].crashes_in_a_row, self.envs[env].attempts, self.envs[env].steps_blamed = 0, [], []
            case Rendered(env):
                self.envs[env].render_crashes = 0
            case Began(env, digests):
                self._compare_beginnings(env, digests)
            case MonitorSizes(env, sizes):
                self.envs[env].monitor_sizes_at_load = sizes
            case WrapperState(env, encoded):
                self.envs[env].wrapper_state = encoded
            case Changed(envs, name, key, call, had_arguments, word):
                for history in map(self.envs.__getitem__, envs):
                    if call is None:
                        history.not_replayed[name] = had_arguments or history.not_replayed.get(name, False)
                    else:
                        if self.journal is not None and history.earlier_replays[0] < self.journal.began_at(
                            history.index
                        ):
                            history.earlier_replays = word, list(history.replays.values())
                        history.replays.pop(key, None)  # so that they are replayed in the order of their last use
                        history.replays[key] = call

    def _compare_beginnings(self, env: int, digests: list[int]) -> None:
        for other, theirs in self._beginnings.items():
            if other != env and digests[: len(theirs)] == theirs[: len(digests)]:
                self._reporter.warn_once(
                    "same beginnings",
                    f"the batches of environments {min(env, other)} and {max(env, other)} start with the very same "
                    "random observations, so they are copies of each other. A simulator such as EnvPool takes its "
                    "seed when it is made: derive one from env_context() in the factory.",
                )
        self._beginnings[env] = digests

    def count_crash(self, envs: range, fault: Fault, repeat: bool) -> int:
        """Charge the suspects, unless it is a ``repeat`` that came of resuming. Gives the highest count."""
        suspects = self.suspects(envs, fault)
        for env in suspects:
            env.crashes_in_a_row += not repeat
            if fault.phase is Phase.RESET and env.recording is None:
                env.crashed_reset = fault.request
            elif fault.phase is Phase.RENDER:
                self._count_render_crash(env)
        return max(env.crashes_in_a_row for env in suspects)

    def _count_render_crash(self, env: EnvHistory) -> None:
        env.render_crashes += 1
        if not env.renders:
            self._reporter.warn_once(
                f"render {env.index}",
                f"environment {env.index} crashed in render twice in a row, so its rendering is turned off. "
                "Training goes on; the crash reports say why it crashed.",
            )

    def renew(self, envs: range, death: Death, crashed: bool, recycled: bool) -> None:
        """New ports for the next life, and new seeds where an episode does not go on."""
        for env, episodes in zip(self.of(envs), death.episodes, strict=False):
            env.episodes = max(env.episodes, episodes)
        for name in sorted({name for env in self.of(envs) for name in env.not_replayed}) if recycled else ():
            self._reporter.warn_once(
                f"recycled {name}",
                f"{name_envs(envs)} was recycled, and whatever the method {name!r} had set there is lost. "
                f"If it sets something, such as a curriculum's level, pass replay_methods=[{name!r}].",
            )
        self._latest_port = max([self._latest_port, *death.ports])
        for env, port in zip(self.of(envs), ports_of(envs, death.ports), strict=True):
            env.lives += 1
            env.restarts, env.crashed = env.restarts + crashed, not recycled
            env.port = port or env.port
            if env.recording is None and not (env.loaded and env.seed_is_unused):
                env.new_seeds, env.episodes_before_life = env.new_seeds + 1, self._finished(env)
                env.seed = self.restart_seed(env.base_seed, env.index, env.new_seeds)
            env.episodes_of_life = self._finished(env) - env.episodes_before_life
            env.port_search_start = self._latest_port = policy.next_port_search(
                self._latest_port, self._base_port, self._first_spare_port, self._ports_per_env
            )

    def restart_seed(self, base: int, index: int, life: int) -> int | None:
        choose = getattr(self._given(), "restart_seed", None)
        if choose is None:
            return policy.derive_seed(base, index, life)
        return whole_number(0, None).check("the result of restart_seed", choose(index, life))

    def report(self, envs: range, fault: Fault, death: Death, node: str | None) -> CrashReport:
        operation = f"call of {death.call}" if fault.phase is Phase.CALL and death.call else fault.phase.name.lower()
        running = 0 if len(envs) == 1 else fault.position
        return CrashReport(
            envs=tuple(envs),
            env=None if running is None else envs[running],
            operation=operation,
            cause=fault.summary[:_LONGEST_CAUSE],
            stack=(death.stack if fault.stack is None else fault.stack)[-_LONGEST_STACK:],
            stderr=death.stderr,
            time=datetime.now().astimezone(),
            pid=death.progress.pid,
            old_seeds=tuple(env.seed for env in self.of(envs)),
            old_ports=ports_of(envs, death.ports),
            hint=hint_for(fault.summary, operation, death.stderr),
            not_replayed=tuple(
                sorted({name for env in self.of(envs) for name, listed in env.not_replayed.items() if listed})
            ),
            node=node,
            stdout=death.stdout,
            episode_step=None if running is None or self.journal is None else self.journal.steps(envs[running]),
        )


def ports_of(envs: range, known: Sequence[int]) -> tuple[int | None, ...]:
    return tuple(port or None for port in [*known, *[0] * len(envs)][: len(envs)])
