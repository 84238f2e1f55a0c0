"""Decides how the user's script reaches the workers: run whole, by its top level, or only by its imports."""

import ast
import dataclasses
import linecache
import marshal
import os
import pickle
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from safevec._errors import BadValueError
from safevec._inheritance.harmless import makes_no_setting
from safevec._inheritance.helper_modules import (
    loaded,
    modules_with_settings,
    only_sets_up_logging,
    parse,
    registers_a_class,
)
from safevec._inheritance.own_modules import is_own
from safevec._inheritance.per_process import per_process_statements
from safevec._inheritance.rerun import Statement, TopLevel
from safevec._inheritance.script_analysis import (
    LEARNERS_AND_TOOLS,
    Effect,
    Findings,
    analyse,
    executed,
    is_guard,
    package_of,
)

_PARTICULAR_ABOUT_ORDER = ("torch", "tensorflow", "jax")
_LONGEST_VALUE = 64 * 1024


@dataclasses.dataclass
class ScriptPlan:
    """What workers do about the script. See ``Inheritance`` for the first four fields."""

    rerun: TopLevel | dict[str, str] | None = None
    imports: list[str] = dataclasses.field(default_factory=list)
    imports_before: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    unsafe_helpers: dict[str, str] = dataclasses.field(default_factory=dict)
    configures_logging: bool = False  # The top level has called ``logging.basicConfig``.
    # Workers will not see these changes. Each comes with the name of its file.
    lost: list[tuple[str, Effect]] = dataclasses.field(default_factory=list)


def plan_script(rerun_main: bool | str) -> ScriptPlan:
    """Read the running script, and decide."""
    main, line = _running_script()
    path = main.get("__file__") or ""
    package = main.get("__package__")
    is_file = os.path.isfile(path)
    if rerun_main is True:
        if not is_file:
            raise BadValueError("rerun_main=True needs a script file, and this is a notebook, a prompt or stdin.")
        name = getattr(main.get("__spec__"), "name", None)
        if name is None or (name == "__main__" and not package):  # A profiler gives a script that name.
            return ScriptPlan({"init_main_from_path": os.path.abspath(path)})
        return ScriptPlan({"init_main_from_name": name})
    where, source = _read(main, path if is_file else None)
    tree = parse(source)
    if tree is None or (is_file and not is_own(path)):  # A launcher such as pytest's is not the user's code.
        return ScriptPlan()
    findings = analyse(tree)
    plan = ScriptPlan(None, loaded(findings.effect_imports, package), _imports_before(findings.imports, package))
    plan.configures_logging = any(
        each.path == "logging.basicConfig" and not each.guarded for each in _made_so_far(findings.effects, line)
    )
    if rerun_main is False:
        return plan
    reached = [node for node in tree.body if line is None or node.lineno <= line]
    is_guarded = any(line is None or line in guard for guard in findings.guards)
    if is_file and is_guarded and _needs_rerun(reached, main):
        plan.rerun = _top_level(tree, reached, os.path.abspath(path), main)
    elif is_file and is_guarded:
        safe_helpers, plan.unsafe_helpers = modules_with_settings(reached, package)
        plan.imports += safe_helpers
    lost = _lost(findings, plan.rerun is not None, line if is_file else None)
    plan.lost = [(where, each) for each in lost]
    return plan


def in_import_order(names: Iterable[str]) -> list[str]:
    """Return those of these modules that the trainer has imported, in the order in which it did."""
    wanted = set(names) - {"__main__", "__mp_main__"}
    return [name for name, module in list(sys.modules.items()) if name in wanted and module is not None]


def _running_script() -> tuple[dict[str, Any], int | None]:
    """Return the script's globals, and the line that its top level has reached.

    Under a profiler it is not ``__main__``.
    """
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    found = []
    while frame is not None:
        names = frame.f_globals
        file = frame.f_code.co_filename
        is_top_level = frame.f_code.co_name == "<module>" and names.get("__name__") == "__main__"
        # A debugger runs code of its own in the script's globals.
        if is_top_level and is_own(file) and os.path.basename(names.get("__file__") or file) == os.path.basename(file):
            found.append((names, frame.f_lineno))
        frame = frame.f_back
    main = vars(sys.modules["__main__"])
    return found[-1] if found and "_ih" not in main else (main, None)


def _read(main: dict[str, Any], path: str | None) -> tuple[str, str]:
    """Return what to call the script, and its source."""
    if path is not None:
        return path, "".join(linecache.getlines(path))
    if "_ih" not in main and "-c" in sys.orig_argv[:-1] and sys.argv[:1] == ["-c"]:
        return "<string>", sys.orig_argv[sys.orig_argv.index("-c") + 1]
    # IPython keeps the cells that have run, in ``_ih``. A prompt and stdin keep nothing.
    return "<the notebook's cells>", "\n".join(filter(parse, main.get("_ih", ())))


def _needs_rerun(reached: list[ast.stmt], main: dict[str, Any]) -> bool:
    """Return whether these statements may do something for a worker that it cannot take from the trainer."""
    return not makes_no_setting(reached) or bool(per_process_statements(reached)) or registers_a_class(main)


def _top_level(tree: ast.Module, reached: list[ast.stmt], path: str, main: dict[str, Any]) -> TopLevel:
    futures = [node for node in reached if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    times_bound = Counter(_names_bound_by(ast.walk(tree)))
    per_process = per_process_statements(reached)
    statements = []
    for node in reached:
        for part in node.orelse if isinstance(node, ast.If) and is_guard(node.test) else [node]:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                code = compile(ast.Module([*futures, part], []), path, "exec", dont_inherit=True)
            if part in per_process:  # None of the trainer's results stands in for its own.
                statements.append(Statement(part.lineno, marshal.dumps(code), is_per_process=True))
                continue
            is_assignment = isinstance(part, ast.Assign | ast.AnnAssign)
            binds = tuple(
                name for name in _names_bound_by(executed([part])) if is_assignment and times_bound[name] == 1
            )
            statements.append(Statement(part.lineno, marshal.dumps(code), _assigns_call_to(part), binds))
    wanted = {name for each in statements for name in (*each.binds, *(each.assigns_call_to or ()))}
    values = {name: pickle.dumps(main[name]) for name in wanted if name in main and _is_simple(main[name])}
    values = {name: pickled for name, pickled in values.items() if len(pickled) <= _LONGEST_VALUE}
    return TopLevel(path, main.get("__package__"), statements, values)


def _names_bound_by(nodes: Iterable[ast.AST]) -> list[str]:
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _assigns_call_to(node: ast.stmt) -> tuple[str, ...] | None:
    """See ``Statement.assigns_call_to``."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return ()
    if isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
        return tuple(_names_bound_by(node.targets))
    return None


def _is_simple(value: Any) -> bool:
    is_path = isinstance(value, PurePath) and type(value).__module__.startswith("pathlib")
    if is_path or type(value) in (type(None), bool, int, float) or type(value).__module__ == "datetime":
        return not isinstance(value, type)
    if type(value) is tuple:
        return len(value) < 100 and all(map(_is_simple, value))
    return type(value) in (str, bytes) and len(value) <= _LONGEST_VALUE


def _made_so_far(effects: list[Effect], line: int | None) -> list[Effect]:
    return [each for each in effects if line is None or each.line <= line]


def _lost(findings: Findings, will_rerun: bool, line: int | None) -> list[Effect]:
    reached = [each for each in _made_so_far(findings.effects, line) if each.certain]
    lost = dict.fromkeys(each for each in reached if each.guarded or not will_rerun)
    return [each for each in lost if not (each.is_bare_call and only_sets_up_logging(each.path))]


def _imports_before(modules: list[str], package: str | None) -> dict[str, list[str]]:
    """For each learner's package that the trainer has, return the script's imports that came before it."""
    light = LEARNERS_AND_TOOLS | sys.stdlib_module_names
    own = [name for name in loaded(modules, package) if package_of(name) not in light]
    order = in_import_order([*own, *_PARTICULAR_ABOUT_ORDER])
    before = {
        name: [each for each in order[: order.index(name)] if each in own]
        for name in _PARTICULAR_ABOUT_ORDER
        if name in order
    }
    return {name: earlier for name, earlier in before.items() if earlier}
