"""Decides how the user's script reaches the workers: run again, or only its imports and registrations."""

import copy
import importlib.util
import linecache
import os
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

import gymnasium

from safevec._errors import BadValueError
from safevec._inheritance.script_analysis import Findings, analyse
from safevec._transport.codec import encode
from safevec._worker.script import Parcel


def plan_script(rerun_main: bool | str) -> tuple[dict[str, str] | None, list[str]]:
    """How to run the script again, if at all, and the modules to import for their effect."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None) or ""
    name = getattr(getattr(main, "__spec__", None), "name", None)
    is_file = os.path.isfile(path)
    rerun = {"init_main_from_name": name} if name else {"init_main_from_path": os.path.abspath(path)}
    if rerun_main is True:
        if not is_file:
            raise BadValueError("rerun_main=True needs a script file, and this is a notebook, a prompt or stdin.")
        return rerun, []
    if is_file and "-packages" in path:  # a launcher such as pytest's, not the user's code
        return None, []
    line = _running_line(main)
    imports = []
    for where, findings in _read(main, path if is_file else None):
        guarded = any(line in guard for guard in findings.guards) or (line is None and findings.guards)
        # multiprocess never runs a package's __main__ again.
        can_rerun = is_file and guarded and not (name or "").endswith("__main__")
        will_rerun = rerun_main == "auto" and can_rerun and any(not each.guarded for each in findings.effects)
        if rerun_main == "auto":
            _warn_of_lost_effects(where, findings, bool(will_rerun), line if is_file else None)
        imports += _loaded(findings.effect_imports, getattr(main, "__package__", None))
        if will_rerun:
            return rerun, imports
    return None, imports


def _read(main: Any, path: str | None) -> list[tuple[str, Findings]]:
    if path is not None:
        sources = {path: "".join(linecache.getlines(path))}
    elif "_ih" not in vars(main) and "-c" in sys.orig_argv[:-1] and sys.argv[:1] == ["-c"]:
        sources = {"<string>": sys.orig_argv[sys.orig_argv.index("-c") + 1]}
    else:  # IPython keeps the cells that have run; a prompt and stdin keep nothing
        cells = [cell for cell in vars(main).get("_ih", ()) if _parses(cell)]
        sources = {"<the notebook's cells>": "\n".join(cells)}
    return [(where, analyse(source)) for where, source in sources.items() if _parses(source)]


def _parses(source: str) -> bool:
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(source, "", "exec", dont_inherit=True)
        return True
    return False


def _running_line(main: Any) -> int | None:
    """The line that the script's top level has reached."""
    frame, line = sys._current_frames().get(threading.main_thread().ident or 0), None
    while frame is not None:
        if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
        frame = frame.f_back
    return line


def _warn_of_lost_effects(where: str, findings: Findings, will_rerun: bool, line: int | None) -> None:
    for effect in findings.effects:
        reached = line is None or effect.line <= line
        if effect.certain and reached and (effect.guarded or not will_rerun):
            warnings.warn(
                f"{where}, line {effect.line}: `{effect.text}` changes an imported module, and workers will not "
                "see that. Do it inside the environment's factory, or at the top level of a script whose other "
                "work is under `if __name__ == '__main__':`. If they need not see it, pass rerun_main=False.",
                stacklevel=1,
            )


def _loaded(modules: list[str], package: str | None) -> list[str]:
    """Those that the script did import: the others lie on a branch that was not taken."""
    names = []
    for module in modules:
        with suppress(ImportError):
            names.append(importlib.util.resolve_name(module, package))
    return [name for name in names if sys.modules.get(name) is not None]


def encode_registry() -> bytes:
    """Gymnasium's registry, and the script's objects that it names."""
    specs, script_objects = {}, {}
    for env_id, original in gymnasium.registry.items():
        spec = specs[env_id] = copy.copy(original)
        for field in ("entry_point", "vector_entry_point"):
            entry = getattr(spec, field)
            if callable(entry):
                setattr(spec, field, _parcel(entry, f"the entry point of {env_id!r}"))
            elif entry and entry.startswith("__main__:") and hasattr(sys.modules["__main__"], entry[9:]):
                script_objects[entry[9:]] = _parcel(getattr(sys.modules["__main__"], entry[9:]), repr(entry))
    try:
        return encode((specs, script_objects))
    except Exception:  # only an environment that is really made may fail for this
        for env_id, spec in specs.items():
            if (whole := _parcel(spec, f"the registration of {env_id!r}")).encoded is None:
                specs[env_id] = type(spec)(env_id, entry_point=whole)  # type: ignore[arg-type]
        return encode((specs, script_objects))


def _parcel(value: Any, name: str) -> Parcel:
    try:
        return Parcel(encode(value))
    except Exception as error:
        return Parcel(None, f"{name} cannot be pickled ({error}). Register it inside the factory.")
