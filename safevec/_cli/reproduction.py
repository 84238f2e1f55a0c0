"""Builds a recorded environment, with no trainer, and plays it up to its fault."""

import dataclasses
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from safevec._cli.findings import Finding
from safevec._cli.probing import Begin
from safevec._reports import recording_file
from safevec._reports.recording_file import Content
from safevec._transport.codec import ReplyEncoder, decode
from safevec._transport.layout import Layout
from safevec._transport.messages import Autoreset, Call, Inheritance, ScriptPart, Setup, StepPlan
from safevec._transport.recording import CALL, NEVER_RESET, RESET, Recording, Start
from safevec._transport.table import TablePlan
from safevec._worker import generators, outputs, wrapper_state
from safevec._worker.access import perform
from safevec._worker.context import EnvContext, PortLease, provide_contexts
from safevec._worker.kinds import as_environment
from safevec._worker.layers import innermost
from safevec._worker.nans import Nans
from safevec._worker.player import Player
from safevec._worker.seeding import seed_globals_and_later_torch
from safevec._worker.setup import apply_settings, set_up, sparing_files

BUILD = "build"
_VIDEO_SECONDS = 5


class NoTrainer:
    """Stands where a worker's ``Parent`` would."""

    def __init__(self) -> None:
        self.encoder = ReplyEncoder()

    def send(self, message: Any) -> None:
        """Log records are shown here already."""

    def warn_once(self, topic: str, text: str) -> None:
        print(f"safevec: {text}", file=sys.stderr)


class _Context:
    def __init__(self, content: Content, seed: int | None) -> None:
        base, count = content.ports
        self._current = EnvContext(content.env, seed, content.restarts, PortLease(base, base, count))
        provide_contexts(lambda: self._current)

    def note_seed(self, seed: int | None) -> None:
        self._current = dataclasses.replace(self._current, seed=seed)


def reproduce(path: str, video: str | None) -> Iterator[Begin | Finding]:
    yield Begin(BUILD)
    content, parent = recording_file.read(path), NoTrainer()
    recording = NEVER_RESET._replace(settings=content.settings)
    recording = recording if content.recording is None else Recording(*content.recording)
    setup = _set_up(content, parent)
    start = None if recording.start is None else Start.read(recording.start)
    seed, global_states = (content.seed, None) if start is None else start.build
    context = _Context(content, seed)
    with closing(_build(content, setup, recording, seed, global_states)) as env:
        if content.stepping is not None and content.phase != BUILD:
            spaces, rows, grouped, autoreset, vector_rewards = content.stepping
            observations, actions = map(Layout, decode(spaces)[0])
            table = TablePlan(rows[content.env : content.env + 1], observations, actions, grouped, False)
            plan = StepPlan(table, Autoreset(autoreset), 0.0, vector_rewards)
            nans = Nans("crash" if content.on_nan == "crash" else "ignore", parent.warn_once)
            with closing(Player(env, content.env, plan, parent, context.note_seed, nans)) as player:
                yield from _play(player, content, recording, start, _Film(env, video, recording.steps))
        yield Begin("close")
    yield Finding("replay", "ok", f"{recording.steps + (content.fatal is not None)} steps and calls, and no fault")


def _set_up(content: Content, parent: Any) -> Setup:
    folder, path, sys.argv, variables = content.surroundings
    sys.path += [entry for entry in path if entry not in sys.path]
    os.environ.update(variables)
    with suppress(OSError, TypeError):  # on another machine, the user has chosen where to run this
        os.chdir(folder)  # type: ignore[arg-type]
    rerun, *rest = content.inheritance
    if isinstance(rerun, tuple):
        rerun = ScriptPart(*rerun) if content.python == sys.implementation.cache_tag else None
    elif rerun is not None and not os.path.exists(rerun.get("init_main_from_path", ".")):
        rerun = None
    if rerun is None and content.inheritance[0] is not None:
        parent.warn_once("", "the script's own settings are left out, since it is gone or was for another Python.")
    imports, registry, settings, files = rest
    inheritance = Inheritance(
        rerun, imports, registry, settings, {n: f for n, f in files.items() if os.path.exists(f)}, {}
    )
    setup = Setup([], inheritance, [], False, None, run_began=0.0)  # so no file is overwritten without a copy
    set_up(setup, parent)
    return setup


def _build(content: Content, setup: Setup, recording: Recording, seed: int | None, global_states: Any) -> Any:
    pickled, arrays, position = content.factories
    with sparing_files(setup):
        factory = pickle.loads(pickled, buffers=map(bytearray, arrays))[position]
        apply_settings(setup)
    if seed is not None:
        seed_globals_and_later_torch(seed)
    if global_states is not None:
        generators.restore_globals(global_states)
    state = wrapper_state.State.read(content.wrapper_state)
    with wrapper_state.resuming_monitor_files(state):
        env = as_environment(factory(), "the factory")
    for encoded in recording.settings:
        perform(env, Call.read(encoded))
    wrapper_state.restore(env, state)
    outputs.silence(env)
    return env


def _play(
    player: Player, content: Content, recording: Recording, start: Start | None, film: "_Film"
) -> Iterator[Begin | Finding]:
    fatal, steps, difference = content.fatal, 0, None
    if content.why_not is not None:
        yield Finding("recording", "warning", f"the episode is not in the file, since {content.why_not}")
    yield Begin("reset")
    if start is not None:
        player.begin(start)
        if recording.first and not player.shows(recording.first, of_rewards_too=True):
            yield (difference := Finding("first difference", "warning", "at the reset: the observation differs"))
    elif fatal is None or fatal[0] != RESET:
        player.reset({"seed": content.seed})
    for event in recording.events:
        film.shoot(steps)
        steps += event[0] != CALL
        yield Begin(f"a call after step {steps}" if event[0] == CALL else f"step {steps}")
        if (found := player.play(event)) and difference is None:
            yield (difference := Finding("first difference", "warning", f"at step {steps}: {found}"))
    if start is not None and difference is None and not player.shows(recording.last):
        yield Finding("first difference", "warning", f"by step {steps}: the observation differs")
    if start is not None or fatal is None or fatal[0] != RESET:
        film.shoot(steps)
    yield from film.save()  # now, since this process may not outlive the next line
    if fatal is not None:
        yield Begin({CALL: f"a call after step {steps}", RESET: "reset"}.get(fatal[0], f"step {steps + 1}"))
        player.call(fatal[1]) if fatal[0] == CALL else player.play(fatal)


class _Film:
    """The last seconds before the fault."""

    def __init__(self, env: Any, path: str | None, steps: int) -> None:
        self._env, self._path = env, path
        self._fps = getattr(env, "metadata", {}).get("render_fps") or 30
        self._frames: deque[Any] = deque(maxlen=int(_VIDEO_SECONDS * self._fps) + 1)
        self._next = steps - int(_VIDEO_SECONDS * self._fps)
        if path is not None:
            with suppress(AttributeError):
                innermost(env).render_mode = "rgb_array"

    def shoot(self, step: int) -> None:
        if self._path is not None and step >= self._next:
            self._next = step + 1
            with suppress(NotImplementedError):
                frame = innermost(self._env).render()
                self._frames += [frame.copy()] if getattr(frame, "ndim", 0) == 3 else []

    def save(self) -> Iterator[Finding]:
        if self._path is None:
            return
        try:
            if not self._frames:
                raise ValueError("the environment rendered no frame")
            from moviepy.video.io.ImageSequenceClip import ImageSequenceClip

            clip = ImageSequenceClip(list(self._frames), fps=self._fps)
            (clip.write_gif if self._path.lower().endswith(".gif") else clip.write_videofile)(self._path, logger=None)
            yield Finding("video", "ok", f"{len(self._frames)} frames are in {self._path}")
        except (ImportError, OSError, ValueError) as error:
            fix = "pip install moviepy" if isinstance(error, ImportError) else ""
            yield Finding("video", "warning", f"none was written: {error}", fix)
