"""Finds the script that is running, and reads its source.

It is not always the module ``__main__``. A profiler or ``runpy`` runs it in globals of its own, and in a process that
``multiprocessing`` has spawned its name is ``__mp_main__``, and its main block has not run.
"""

import ast
import dataclasses
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from safevec._errors import BadValueError
from safevec._inheritance.own_modules import is_own
from safevec._inheritance.source.script_analysis import Effect, Findings, analyse
from safevec._inheritance.source.syntax import without_main_block
from safevec._inheritance.source.users_modules import loaded, parse
from safevec._system.imports import usual_name


@dataclasses.dataclass
class Script:
    """The user's script, at the moment when it makes the environments."""

    name: str  # This is its path, or what to call it if it is no file.
    is_file: bool
    variables: dict[str, Any]
    line: int | None  # Its top level has reached this line. That is None in a notebook, and once it has ended.
    tree: ast.Module
    findings: Findings

    @property
    def package(self) -> str | None:
        """The package that it lies in, if it was started by ``python -m``."""
        return self.variables.get("__package__")

    @property
    def is_guarded(self) -> bool:
        """Whether it makes the environments in its main block, or after its top level has ended."""
        return any(self.line is None or self.line in guard for guard in self.findings.guards)

    def statements_so_far(self) -> list[ast.stmt]:
        """Return the top-level statements that have begun."""
        return [node for node in self.tree.body if self.line is None or node.lineno <= self.line]

    def effects_so_far(self) -> list[Effect]:
        """Return the changes that it has made to imported things."""
        reached = [each for each in self.findings.effects if self.line is None or each.line <= self.line]
        runs_its_main_block = self.variables.get("__name__") != "__mp_main__"
        return [each for each in reached if runs_its_main_block or not each.guarded]

    def all_imports(self) -> list[str]:
        """Return the modules that it has imported, with those of its main block."""
        return self._loaded(self.findings.imports)

    def imports_outside_main_block(self) -> list[str]:
        """Return the modules that it has imported so far, without those of its main block."""
        top_level = ast.Module(without_main_block(self.statements_so_far()), [])
        return self._loaded(analyse(top_level, self.package).imports)

    def _loaded(self, imports: list[str]) -> list[str]:
        own_package = [self.package] if self.package else []  # `python -m` has imported it before the script.
        return loaded([*own_package, *imports])


class _Running(NamedTuple):
    """A script's globals, and the line that its top level has reached, if that is still running."""

    variables: dict[str, Any]
    line: int | None


def read_script() -> Script | None:
    """Return None if the source cannot be read, or is a launcher's such as pytest's, and not the user's."""
    return _read(*_running_scripts()[0])


def read_launchers() -> list[Script]:
    """Return the user's other scripts that have started that one in this process, as by ``runpy``."""
    return [script for each in _running_scripts()[1:] if (script := _read(*each)) is not None]


def scripts_variables() -> dict[str, Any]:
    """Return the globals that the script's functions use."""
    return _running_scripts()[0].variables


def _read(variables: dict[str, Any], line: int | None) -> Script | None:
    path = _file_of(variables)
    is_file = bool(path)
    name, source = (path, "".join(linecache.getlines(path))) if is_file else _source_without_a_file(variables)
    tree = parse(source)
    if tree is None or (is_file and not is_own(path)):
        return None
    return Script(
        name, is_file, variables, line if is_file else None, tree, analyse(tree, variables.get("__package__"))
    )


def whole_script() -> dict[str, str]:
    """Return what tells ``multiprocess`` to run the script as the stock classes do."""
    variables = scripts_variables()
    path = _file_of(variables)
    if not path:
        raise BadValueError("rerun_main=True needs a script file, and this is a notebook, a prompt or stdin.")
    name = getattr(variables.get("__spec__"), "name", None)
    if name is None or (name == "__main__" and not variables.get("__package__")):  # A profiler gives it that name.
        return {"init_main_from_path": os.path.abspath(path)}
    return {"init_main_from_name": name}


def _file_of(variables: dict[str, Any]) -> str:
    """Return the path of the script that has these globals, or "" if it has no file."""
    name = variables.get("__file__") or ""
    is_at_a_prompt = hasattr(sys, "ps1")  # The loader may then be that of a start-up file.
    if not name and not is_at_a_prompt:
        # Python deletes ``__file__`` when the top level ends, though a thread may still be training.
        name = getattr(variables.get("__loader__"), "path", "")
    # A launcher's path may be relative to a directory that the script has left. That is usually on ``sys.path``.
    candidates = (os.path.join(folder, name) for folder in ("", *sys.path))
    return next(filter(os.path.isfile, candidates), "")


def _running_scripts() -> list[_Running]:
    """Return at least one, with the innermost first."""
    main = vars(sys.modules["__main__"])
    if "_ih" in main:  # This is IPython.
        return [_Running(main, None)]
    top_levels = filter(_is_a_scripts_top_level, _main_threads_frames())
    running = [_Running(frame.f_globals, frame.f_lineno) for frame in top_levels]
    if running:
        return running
    # In a spawned process, ``__main__`` has only a copy of the globals, from when the top level ended.
    spawned = [frame.f_globals for frame in _main_threads_frames() if frame.f_globals.get("__name__") == "__mp_main__"]
    return [_Running(spawned[0] if spawned else main, None)]


def _main_threads_frames() -> Iterator[FrameType]:
    """Yield the frames of the main thread's stack, from the innermost outwards.

    Do not keep them in a list. The frame that has the list would be in it, and that cycle would keep every caller's
    variables alive, with the environments and their workers, until Python next collects garbage.
    """
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_a_scripts_top_level(frame: FrameType) -> bool:
    names = frame.f_globals
    file = frame.f_code.co_filename
    is_top_level = frame.f_code.co_name == "<module>" and usual_name(str(names.get("__name__"))) == "__main__"
    # A debugger runs code of its own in the script's globals, and so does ``exec``. ``python -c`` has no file.
    is_its_own_code = os.path.basename(names.get("__file__") or "") == os.path.basename(file)
    return is_top_level and is_own(file) and is_its_own_code


def _source_without_a_file(variables: dict[str, Any]) -> tuple[str, str]:
    """Return what to call the script, and its source."""
    if "_ih" not in variables and "-c" in sys.orig_argv[:-1] and sys.argv[:1] == ["-c"]:
        return "<string>", sys.orig_argv[sys.orig_argv.index("-c") + 1]
    # IPython keeps the cells that have run, in ``_ih``. A prompt and stdin keep nothing.
    return "<the notebook's cells>", "\n".join(filter(parse, variables.get("_ih", ())))
