"""Says why a script died, from its exit code, its output and its libraries."""

import os
import re

from safevec._cli import native
from safevec._cli.findings import Finding
from safevec._cli.probing import describe_exit
from safevec._reports import hints
from safevec._reports.exit_codes import INTERRUPTED, is_fault

FATAL = r"^(Fatal Python error|Windows fatal exception): .*"
_FRAME = re.compile(r'^ *File "(.+)", line (\d+) in (\S+)$', re.MULTILINE)
_SIMULATORS = re.compile(r"mujoco|libE?GL|mesa|glfw|SDL|pybullet|vizdoom|ale_py|Box2D", re.IGNORECASE)
_MOVE_OUT = (
    "Run every environment in a worker, the evaluation environment too: safevec.SafeEnv(make_env). "
    "A crash then costs one episode, and its libraries stay out of the learner's process."
)
_USE_SAFEVEC = "With SafeSubprocVecEnv or SafeVectorEnv in its place, such a crash costs one episode and is explained."
_USE_POOL = (
    "Tensors on a Queue travel as shared descriptors, which die with their sender, and a Queue never learns of a "
    "dead worker. safevec.EpisodePool replaces such a pool."
)
_LEARNER = (
    "No restart can help the learner. Run `safevec doctor` to test torch alone; try device='cpu' and "
    "OMP_NUM_THREADS=1 to narrow it down; reinstall numpy and torch from one source."
)
Frame = tuple[str, str, str]  # This is a file, a line and a function.


def _stacks_in(output: str) -> list[str]:
    return [output[found.start() :] for found in re.finditer(FATAL, output, re.MULTILINE)]


def last_stack_in(output: str) -> str:
    """Return the output from the last stack that a fatal signal has printed, or "" if there is none."""
    return ["", *_stacks_in(output)][-1]


def diagnose(exit_code: int, output: str, libraries: list[str], source: str) -> list[Finding]:
    """Return what a script's end shows. ``libraries`` are the native ones that it had loaded, if that is known."""
    dumps = _stacks_in(output)
    uses_queue = "Queue(" in source
    interrupted = exit_code in INTERRUPTED
    last_dump = last_stack_in(output)
    if is_fault(exit_code, last_dump) and not interrupted:
        return _fatal_signal(exit_code, last_dump, output, libraries, uses_queue)
    findings = []
    if dumps:
        frames = _frames(dumps[0])
        cause = dumps[0].splitlines()[0].partition(": ")[2]
        fix = f"{hints.hint_from_text(output) or ''} {_USE_POOL if uses_queue else _USE_SAFEVEC}".strip()
        detail = f"an environment's worker process died, not the learner: {cause} at {_place(frames)}"
        findings.append(Finding("worker", "broken", detail, fix))
    if survived := re.findall(r"^safevec: (.* crashed during .*)$", output, re.MULTILINE):
        detail = f"safevec reported crashes of environments, not of the learner. The last: {survived[-1]}"
        findings.append(Finding("environments", "warning", detail, "See the reports above."))
    if exit_code == 0:
        return [Finding("script", "ok", "finished"), *findings]
    last_line = next(
        (line for line in reversed(output.splitlines()) if re.match(r"[\w.]+(Error|Exception)\b", line)), ""
    )
    detail = "interrupted" if interrupted else f"{describe_exit(exit_code)}, not by a signal. {last_line}".strip()
    fix = hints.hint_from_text(output[-2000:]) or ("" if findings else "See the traceback above.")
    return [Finding("script", "warning" if interrupted else "broken", detail, fix), *findings]


def _fatal_signal(exit_code: int, dump: str, output: str, libraries: list[str], uses_queue: bool) -> list[Finding]:
    frames = _frames(dump)
    in_env = _in_an_environment(frames)
    who = "an environment that lives in the learner's process" if in_env else "the learner, not an environment"
    runtimes = native.openmp_runtimes(libraries)
    shown = native.notable(libraries)
    simulators = sorted({os.path.basename(path) for path in libraries if _SIMULATORS.search(os.path.basename(path))})
    known = hints.hint_from_text(output[-len(dump) - 4000 :])
    if known == hints.OPENMP or (not known and not in_env and native.runtimes_clash(runtimes)):
        cause = "two OpenMP runtimes:\n" + "\n".join(runtimes)
        fix = hints.OPENMP
    elif known or exit_code == -9:
        cause = "the one that its last output shows" if known else "it was killed from outside, most often for memory"
        fix = known or hints.KILLED
    elif in_env:
        cause = "a fault in the simulator's native code"
        fix = _MOVE_OUT
    elif uses_queue:
        cause = "a tensor that came through a Queue"
        fix = _USE_POOL
    elif simulators:
        cause = f"a simulator's libraries beside torch's: {', '.join(simulators[:4])}"
        fix = f"{_MOVE_OUT} {_LEARNER}"
    else:
        cause = "a fault in native code that the line above calls"
        fix = _LEARNER
    findings = [
        Finding("script", "broken", describe_exit(exit_code, dump)),
        Finding("where", "broken", f"{who}: {_place(frames)}" if frames else "unknown: it left no Python stack"),
        Finding("likely cause", "broken", cause, fix),
    ]
    listed = Finding("native libraries", "ok", f"{len(libraries)} were loaded. Of note:\n" + "\n".join(shown))
    return [*findings, listed] if libraries else findings  # Windows' loader keeps no log.


def _frames(dump: str) -> list[Frame]:
    """Return the crashed thread's frames, innermost first. torch's own threads have none, so then the main thread's."""
    threads = re.split(r"\n(?=(?:Current thread|Thread) 0x)", dump.partition("\nExtension modules:")[0])
    current = [thread for thread in threads if thread.startswith("Current") and _FRAME.search(thread)]
    return _FRAME.findall((current or threads[-1:])[0])


def _in_an_environment(frames: list[Frame]) -> bool:
    for file, _, function in frames:
        if re.search(r"[/\\]torch[/\\]", file):
            continue
        if function in ("step", "reset", "render") or re.search(r"gym(nasium)?[/\\](envs|core|wrappers)", file):
            return True
    return False


def _place(frames: list[Frame]) -> str:
    def is_installed(file: str) -> bool:
        return "-packages" in file or file.startswith(("<", os.path.dirname(os.__file__)))

    places = [f"{file}, line {line}, in {function}" for file, line, function in frames]
    own = [place for place, frame in zip(places, frames, strict=True) if not is_installed(frame[0])]
    calls = [function for _, _, function in frames if function == "backward"][:1]
    chain = list(dict.fromkeys([*places[:1], *own[:1]]))
    return "\ncalled from ".join(chain) + "".join(f"\nduring {name}" for name in calls) or "an unknown place"
