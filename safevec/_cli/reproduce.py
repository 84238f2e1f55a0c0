"""``safevec reproduce FILE``: builds a recorded environment, with no trainer, and plays it up to its fault."""

import argparse
import math
import os
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import Any

from safevec._cli.findings import Finding, show
from safevec._cli.probing import Begin, run_probe
from safevec._errors import BadValueError
from safevec._inheritance.apply import Inheritance, for_another_time, load_factories, set_up
from safevec._inheritance.rerun.copies import CopyKeeper
from safevec._inheritance.rerun.file_guard import is_protecting
from safevec._replay import outputs, recording_file
from safevec._replay.episode_replay import Difference, EpisodeReplay, recipe_for
from safevec._replay.recording import CALL, NEVER_RESET, RESET, Handover, Recording, Start
from safevec._replay.recording_file import Content
from safevec._replay.state.tracker import Trackers
from safevec._reports.report import harmless
from safevec._system.memory.shared_file import SharedFile
from safevec._system.process.status import StatusPage
from safevec._transport.codec import ReplyEncoder, decode
from safevec._transport.layout import Layout
from safevec._transport.messages import Autoreset, Build, Factories, Identity, Limit, Setup, StepPlan
from safevec._transport.table import TablePlan
from safevec._worker.drivers.nans import Nans
from safevec._worker.environments import Environments
from safevec._worker.layers import innermost

_BUILD = "build"
_VIDEO_SECONDS = 5
_HASH_SEED = "PYTHONHASHSEED"
Findings = Iterator[Begin | Finding]


def run(arguments: argparse.Namespace) -> int:
    """Return 1 if the fault comes again, and 0 if not."""
    content = recording_file.read(arguments.file)
    variables = content.surroundings[3]
    if arguments.in_process:
        _restart_with_hash_seed(variables.get(_HASH_SEED))
    print(harmless(f"Recorded: environment {content.env}, during {content.phase}: {content.cause}"), flush=True)
    video = arguments.video and os.path.abspath(arguments.video)
    if video and os.path.exists(video):
        raise BadValueError(f"{arguments.video} exists already. Name a new file.")
    probe = partial(_reproduce, os.path.abspath(arguments.file), video)
    if arguments.in_process:
        return _in_process(probe(), content)
    start_limit, step_limit = (limit or math.inf for limit in content.timeouts)
    findings = run_probe(
        probe, start_limit, "", lambda check: start_limit if check == _BUILD else step_limit, variables
    )
    fault = next((finding for finding in findings if finding.status == "broken"), None)
    if fault is not None and _is_unusable(fault.check, content):
        raise BadValueError(harmless(f"the environment cannot be built here: {fault.detail}\n{fault.evidence}"))
    show(findings, as_json=False)
    print("The fault did not come again." if fault is None else f"The fault came again, at: {fault.check}.")
    return int(fault is not None)


def _is_unusable(check: str, content: Content) -> bool:
    """A failure in the build is the file's or this machine's, unless that is where the recorded fault came."""
    return check in ("start", _BUILD) and content.phase not in ("start", "build")


def _restart_with_hash_seed(hash_seed: str | None) -> None:
    """Python takes this seed only when it starts. A debugger follows ``exec``, which Windows lacks."""
    if hash_seed is not None and _HASH_SEED not in os.environ and os.name == "posix" and "reproduce" in sys.orig_argv:
        os.execve(sys.executable, sys.orig_argv, {**os.environ, _HASH_SEED: hash_seed})


def _in_process(items: Iterable[Begin | Finding], content: Content) -> int:
    """A signal ends this process, and an exception goes on up, for a debugger to catch."""
    import faulthandler

    faulthandler.enable()
    check = "start"
    try:
        for item in items:
            if isinstance(item, Finding):
                print(harmless(f"{item.check}: {item.detail}"), flush=True)
            else:
                check = item
    except Exception as error:
        if _is_unusable(check, content):
            raise BadValueError(f"the environment cannot be built here: {error!r}") from error
        if not isinstance(error, BadValueError):
            raise
        traceback.print_exc()
        return 1
    print("The fault did not come again.")
    return 0


class _NoTrainer:
    """The ``Outbox`` of an environment that has no trainer."""

    def __init__(self) -> None:
        self.encoder = ReplyEncoder()

    def send(self, message: Any, name: str = "a message") -> None:
        """Drop the message. A log record has been shown here already."""

    def warn_once(self, topic: str, text: str) -> None:
        """Print the warning."""
        print(f"safevec: {text}", file=sys.stderr)

    def turn(self, limit: Limit) -> AbstractContextManager[None]:
        """Go on at once, since there is no other worker."""
        return nullcontext()


def _reproduce(path: str, video: str | None) -> Findings:
    yield Begin(_BUILD)
    content = recording_file.read(path)
    outbox = _NoTrainer()
    recording = (
        NEVER_RESET._replace(settings=content.settings) if content.recording is None else Recording(*content.recording)
    )
    environments = _build(content, recording, outbox)
    with closing(environments.envs[0]) as env:
        if content.stepping is not None and content.phase != _BUILD:
            (tracker,) = Trackers([env]).each
            nans = Nans("crash" if content.on_nan == "crash" else "ignore", outbox.warn_once)
            with closing(
                EpisodeReplay(environments, 0, tracker, _plan(content.stepping, content.env), outbox, nans)
            ) as replay:
                yield from _play(replay, content, recording, _Film(env, video, recording.steps))
        yield Begin("close")
    yield Finding("replay", "ok", f"{recording.steps + (content.fatal is not None)} steps and calls, and no fault")


def _build(content: Content, recording: Recording, outbox: _NoTrainer) -> Environments:
    """Set this process up as the worker was, and build the environment as its successor would."""
    folder, paths, sys.argv, variables = content.surroundings
    sys.path += [entry for entry in paths if entry not in sys.path]
    os.environ.update(variables)
    if folder is not None:
        with suppress(OSError):  # On another machine, the user has chosen where to run this.
            os.chdir(folder)
    recorded = Inheritance.read(content.inheritance)
    inheritance = for_another_time(recorded, content.python)
    if inheritance.rerun is None and recorded.rerun is not None:
        outbox.warn_once("", "the script's own settings are left out, since it is gone or was for another Python.")
    setup = Setup([], inheritance, [], spin=False, seed=None, run_began=0.0)
    set_up(setup, outbox.send, outbox.warn_once)
    # Any file that exists is copied before it is overwritten.
    CopyKeeper(0.0, is_protecting, outbox.warn_once)
    base_port, ports_per_env = content.ports
    identity = Identity(
        content.env,
        content.seed,
        content.restarts,
        base_port,
        wrapper_state=content.wrapper_state,
        handover=Handover(recording, None),
    )
    pickled, arrays, local_index = content.factories
    factories = Factories(pickled, [], inheritance.imports if content.imports is None else content.imports)
    build = Build(0, factories, [identity], base_port, ports_per_env, content.on_nan)
    with closing(SharedFile.create("status")) as file:
        environments = Environments(StatusPage(file), outbox)
    environments.provide_contexts(build)
    factory = load_factories(factories, arrays, setup, outbox.warn_once)[local_index]
    environments.build([factory], [recipe_for(identity, build)], build)
    outputs.silence(environments.envs[0])
    return environments


def _plan(stepping: tuple[Any, ...], env: int) -> StepPlan:
    """Undo ``describe_stepping``, for one environment."""
    spaces, rows, grouped, autoreset, vector_rewards = stepping
    observations, actions = map(Layout, decode(spaces)[0])
    table = TablePlan(rows, observations, actions, grouped, lends=False)
    return StepPlan(table, Autoreset(autoreset), 0.0, vector_rewards).for_one(env)


def _play(replay: EpisodeReplay, content: Content, recording: Recording, film: "_Film") -> Findings:
    fatal = content.fatal
    steps = recording.steps
    if content.why_not is not None:
        yield Finding("recording", "warning", f"the episode is not in the file, since {content.why_not}")
    yield Begin("reset")
    if recording.start is not None:
        replay.begin(recording, Start.read(recording.start))
        if names := ", ".join(replay.restorer.not_carried):
            yield Finding("state", "warning", f"this may not be as it was: {names}")
        yield from _play_events(replay, recording, film)
        film.shoot(steps)
    elif fatal is None or fatal[0] != RESET:
        replay.player.reset({"seed": content.seed})
        film.shoot(steps)
    yield from film.save()  # This is done now, since the process may not outlive the fault.
    if fatal is not None and fatal[0] == CALL:
        yield Begin(f"a call after step {steps}")
        replay.player.call(fatal[1])
    elif fatal is not None:
        yield Begin("reset" if fatal[0] == RESET else f"step {steps + 1}")
        replay.player.play(fatal)


def _play_events(replay: EpisodeReplay, recording: Recording, film: "_Film") -> Findings:
    has_differed = False
    for item in replay.events(recording):
        if not isinstance(item, Difference):
            film.shoot(item.steps if item.is_call else item.steps - 1)
            yield Begin(f"a call after step {item.steps}" if item.is_call else f"step {item.steps}")
        elif not has_differed:
            has_differed = True
            yield Finding("first difference", "warning", item.text)


class _Film:
    """Keeps the frames of the last seconds before the fault, if there is a ``path`` for them."""

    def __init__(self, env: Any, path: str | None, steps: int) -> None:
        self._env = env
        self._path = path
        self._fps = getattr(env, "metadata", {}).get("render_fps") or 30
        length = int(_VIDEO_SECONDS * self._fps)
        self._frames: deque[Any] = deque(maxlen=length + 1)
        self._next_step = steps - length
        if path is not None:
            with suppress(AttributeError):
                innermost(env).render_mode = "rgb_array"

    def shoot(self, step: int) -> None:
        """Keep a frame of the environment after so many steps, if that is late enough."""
        if self._path is not None and step >= self._next_step:
            self._next_step = step + 1
            with suppress(NotImplementedError):
                frame = innermost(self._env).render()
                if getattr(frame, "ndim", 0) == 3:
                    self._frames.append(frame.copy())

    def save(self) -> Iterator[Finding]:
        """Write the video."""
        if self._path is None:
            return
        try:
            if not self._frames:
                raise ValueError("the environment rendered no frame")
            from moviepy.video.io.ImageSequenceClip import ImageSequenceClip

            clip = ImageSequenceClip(list(self._frames), fps=self._fps)
            write = clip.write_gif if self._path.lower().endswith(".gif") else clip.write_videofile
            write(self._path, logger=None)
            yield Finding("video", "ok", f"{len(self._frames)} frames are in {self._path}")
        except (ImportError, OSError, ValueError) as error:
            fix = "pip install moviepy" if isinstance(error, ImportError) else ""
            yield Finding("video", "warning", f"none was written: {error}", fix)
