"""Decides how the user's script reaches the workers: run whole, by its top level, or only by its imports."""

import ast
import dataclasses
import linecache
import os
import sys
import threading
from collections.abc import Collection, Iterable
from typing import Any

from safevec._errors import BadValueError
from safevec._inheritance.harmless import makes_no_setting
from safevec._inheritance.helper_modules import Helpers
from safevec._inheritance.needed_modules import imports_anywhere, needed_modules
from safevec._inheritance.own_modules import is_own
from safevec._inheritance.per_process import PerProcess, find_per_process
from safevec._inheritance.repeated_imports import warn_of_repeated_imports
from safevec._inheritance.script_analysis import LEARNERS_AND_TOOLS, Effect, Findings, analyse, package_of
from safevec._inheritance.setting_finder import SettingFinder, changes_a_singleton, defines_a_class_that_is_looked_for
from safevec._inheritance.statements import (
    TopLevel,
    bound_once,
    compile_top_level,
    has_plain_values,
    without_main_block,
)
from safevec._inheritance.users_modules import UsersModules, is_being_imported, loaded, parse

_PARTICULAR_ABOUT_ORDER = ("torch", "tensorflow", "jax")


@dataclasses.dataclass
class ScriptPlan:
    """What workers do about the script. See ``Inheritance`` for the first four fields."""

    rerun: TopLevel | dict[str, str] | None = None
    imports: list[str] = dataclasses.field(default_factory=list)
    imports_before: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    helpers: dict[str, TopLevel] = dataclasses.field(default_factory=dict)
    needed_with_settings: list[str] = dataclasses.field(default_factory=list)  # See ``ModulesWithSettings``.
    import_order: list[str] = dataclasses.field(default_factory=lambda: list(sys.modules))
    configures_logging: bool = False  # The top level has called ``logging.basicConfig``.
    # Workers will not see these changes. Each comes with the name of its file.
    lost: list[tuple[str, Effect]] = dataclasses.field(default_factory=list)


def plan_script(rerun_main: bool | str, needed: Collection[str]) -> ScriptPlan:
    """Read the running script, and decide. ``needed`` are the modules that the environments are known to import."""
    main, line = _running_script()
    path = main.get("__file__") or ""
    package = main.get("__package__")
    is_file = os.path.isfile(path)
    if rerun_main is True:
        return ScriptPlan(_whole_script(main))
    where, source = _read(main, path if is_file else None)
    tree = parse(source)
    if tree is None or (is_file and not is_own(path)):  # A launcher such as pytest's is not the user's code.
        return ScriptPlan()
    findings = analyse(tree)
    for_effect = [name for name in loaded(findings.effect_imports, package) if not is_being_imported(name)]
    plan = ScriptPlan(None, for_effect, _imports_before(findings.imports, package))
    modules = UsersModules()
    own_package = [package] if package else []  # `python -m` has imported it before the script.
    plan.import_order = modules.starting_order(loaded([*own_package, *findings.imports], package))
    plan.configures_logging = any(
        each.path == "logging.basicConfig" and not each.guarded for each in _made_so_far(findings.effects, line)
    )
    if rerun_main is False:
        return plan
    reached = [node for node in tree.body if line is None or node.lineno <= line]
    is_guarded = any(line is None or line in guard for guard in findings.guards)
    imports = loaded([*own_package, *analyse(ast.Module(without_main_block(reached), [])).imports], package)
    per_process = find_per_process(reached, modules.per_process_among(imports))
    finder = SettingFinder(modules)
    if is_file and is_guarded and _needs_rerun(reached, per_process, main):
        shared = bound_once(tree.body)
        queries = [
            node for node in reached if _only_asks(node, findings, finder) and has_plain_values(node, shared, main)
        ]
        plan.rerun = compile_top_level(reached, os.path.abspath(path), main, per_process.statements, shared, queries)
        if "__main__" in needed:  # An entry point names a class of the script, which may use any of its imports.
            needed = [*needed, *imports]
    needed = needed_modules([*needed, *_imported_by_factories(tree, package, modules.imported_with(imports))], modules)
    warn_of_repeated_imports(needed, modules)
    _plan_helpers(plan, Helpers(modules, finder, needed), imports)
    made = _made_so_far(findings.effects, line if is_file else None)
    not_rerun = [each for each in made if each.guarded or plan.rerun is None]
    lost = [(where, each) for each in _lost(not_rerun, needed)]
    lost += [patch for call in not_rerun if not call.certain for patch in finder.patches_behind(call)]
    for name in modules.imported_with(loaded(findings.imports, package)):
        if name not in needed and name not in plan.helpers:  # The main block imports it, or it is still running.
            lost += [(name, each) for each in _lost(modules.read(name).findings.effects, needed)]
    plan.lost = [(file, each) for file, each in dict.fromkeys(lost) if not finder.is_harmless_call(each)]
    return plan


def _whole_script(main: dict[str, Any]) -> dict[str, str]:
    """Return what tells ``multiprocess`` to run the script as the stock classes do."""
    path = main.get("__file__") or ""
    if not os.path.isfile(path):
        raise BadValueError("rerun_main=True needs a script file, and this is a notebook, a prompt or stdin.")
    name = getattr(main.get("__spec__"), "name", None)
    if name is None or (name == "__main__" and not main.get("__package__")):  # A profiler gives a script that name.
        return {"init_main_from_path": os.path.abspath(path)}
    return {"init_main_from_name": name}


def _imported_by_factories(tree: ast.Module, package: str | None, at_top_level: list[str]) -> list[str]:
    """Return the modules that a factory or an environment in the script may import when it is called.

    If only a function has brought a module into the trainer, that function is the trainer's, as ``main`` is.
    """
    definitions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return [name for name in imports_anywhere(definitions, package) if name in at_top_level or not _is_in_trainer(name)]


def _is_in_trainer(path: str) -> bool:
    """Return whether the trainer has this module, or this name from a module."""
    module, _, name = path.rpartition(".")
    return path in sys.modules or name in getattr(sys.modules.get(module), "__dict__", ())


def _needs_rerun(reached: list[ast.stmt], per_process: PerProcess, main: dict[str, Any]) -> bool:
    """Return whether these statements may do something for a worker that it cannot take from the trainer."""
    return (
        not makes_no_setting(reached)
        or per_process.does_more_than_import()
        or defines_a_class_that_is_looked_for(main, "__main__")
    )


def _only_asks(statement: ast.stmt, findings: Findings, finder: SettingFinder) -> bool:
    """Return whether this is like ``COMMIT = git_hash()``, which reaches only Python's library and harmless code."""
    effects = [each for each in findings.effects if each.statement_line == statement.lineno]
    return isinstance(statement, ast.Assign) and all(map(finder.is_harmless_call, effects))


def _plan_helpers(plan: ScriptPlan, helpers: Helpers, scripts_imports: list[str]) -> None:
    """Add to the plan what the user's modules do when they are imported."""
    if plan.rerun is not None:
        plan.helpers = helpers.top_levels([*plan.imports, *scripts_imports])
        return
    with_settings = helpers.with_settings(scripts_imports)
    plan.imports += with_settings.for_effect
    plan.needed_with_settings = with_settings.needed
    plan.helpers = helpers.top_levels(plan.imports)


def in_import_order(names: Iterable[str], order: Iterable[str] = sys.modules) -> list[str]:
    """Return those of these modules that the trainer has imported, in this order, or else in that of their ends."""
    wanted = set(names) - {"__main__", "__mp_main__"}
    return [name for name in list(order) if name in wanted and sys.modules.get(name) is not None]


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


def _made_so_far(effects: list[Effect], line: int | None) -> list[Effect]:
    return [each for each in effects if line is None or each.line <= line]


def _lost(effects: list[Effect], needed: Collection[str]) -> list[Effect]:
    """Return those of these effects, which no worker repeats, that are worth a warning."""

    def matters(effect: Effect) -> bool:
        is_likely = effect.is_likely or changes_a_singleton(effect)
        return effect.certain or (is_likely and package_of(effect.path) in needed)

    return list(filter(matters, effects))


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
