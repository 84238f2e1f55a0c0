"""Decides how the user's script reaches the workers: whole, in part, or only by its imports."""

import importlib.util
import linecache
import os
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from safevec._errors import BadValueError
from safevec._inheritance.script_analysis import Effect, Findings, analyse
from safevec._inheritance.script_part import choose_part
from safevec._system.modules import is_own
from safevec._transport.messages import ScriptPart


class ScriptPlan(NamedTuple):
    rerun: ScriptPart | dict[str, str] | None
    imports: list[str]  # for their effect
    lost: list[tuple[str, Effect]]  # changes that workers will not see, each with the file that it is in


def plan_script(rerun_main: bool | str) -> ScriptPlan:
    main, line = _running_script()
    path = main.get("__file__") or ""
    name = getattr(main.get("__spec__"), "name", None)
    name = None if name == "__main__" and not main.get("__package__") else name  # as a profiler names it
    is_file = os.path.isfile(path)
    if rerun_main is True:
        if not is_file:
            raise BadValueError("rerun_main=True needs a script file, and this is a notebook, a prompt or stdin.")
        return ScriptPlan(
            {"init_main_from_name": name} if name else {"init_main_from_path": os.path.abspath(path)}, [], []
        )
    where, source = _read(main, path if is_file else None)
    if (is_file and not is_own(path)) or not _parses(source):  # a launcher such as pytest's is not the user's code
        return ScriptPlan(None, [], [])
    findings = analyse(source)
    imports = _loaded(findings.effect_imports, main.get("__package__"))
    if rerun_main is False:
        return ScriptPlan(None, imports, [])
    guarded = any(line in guard for guard in findings.guards) or (line is None and findings.guards)
    # A package's __main__ is never run again, by multiprocessing either.
    can_rerun = is_file and guarded and not (name or "").endswith("__main__")
    will_rerun = bool(can_rerun) and any(not each.guarded for each in findings.effects)
    part = choose_part(source, os.path.abspath(path), main.get("__package__"), line) if will_rerun else None
    return ScriptPlan(part, imports, [(where, each) for each in _lost(findings, will_rerun, line if is_file else None)])


def _running_script() -> tuple[dict[str, Any], int | None]:
    """The script's globals, and the line that its top level has reached. Under a profiler it is not ``__main__``."""
    frame, found = sys._current_frames().get(threading.main_thread().ident or 0), []
    while frame is not None:
        names, file = frame.f_globals, frame.f_code.co_filename
        is_top_level = frame.f_code.co_name == "<module>" and names.get("__name__") == "__main__"
        # A debugger runs code of its own in the script's globals.
        if is_top_level and is_own(file) and os.path.basename(names.get("__file__") or file) == os.path.basename(file):
            found.append((names, frame.f_lineno))
        frame = frame.f_back
    main = vars(sys.modules["__main__"])
    return found[-1] if found and "_ih" not in main else (main, None)


def _read(main: dict[str, Any], path: str | None) -> tuple[str, str]:
    if path is not None:
        return path, "".join(linecache.getlines(path))
    if "_ih" not in main and "-c" in sys.orig_argv[:-1] and sys.argv[:1] == ["-c"]:
        return "<string>", sys.orig_argv[sys.orig_argv.index("-c") + 1]
    # IPython keeps the cells that have run; a prompt and stdin keep nothing.
    return "<the notebook's cells>", "\n".join(filter(_parses, main.get("_ih", ())))


def _parses(source: str) -> bool:
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(source, "", "exec", dont_inherit=True)
        return True
    return False


def _lost(findings: Findings, will_rerun: bool, line: int | None) -> list[Effect]:
    reached = [each for each in findings.effects if each.certain and (line is None or each.line <= line)]
    return list(dict.fromkeys(each for each in reached if each.guarded or not will_rerun))


def _loaded(modules: list[str], package: str | None) -> list[str]:
    """Those that the script did import: the others lie on a branch that was not taken."""
    names = []
    for module in modules:
        with suppress(ImportError):
            names.append(importlib.util.resolve_name(module, package))
    return [name for name in names if sys.modules.get(name) is not None]
