"""Decides how the user's script reaches the workers: run whole, by its top level, or only by its imports."""

import ast
import dataclasses
import os
import sys
from collections.abc import Collection, Iterable

from safevec._inheritance.lost.handed_over import FromTheRerun, handed_over_code, read_from_the_rerun
from safevec._inheritance.lost.lost_effects import find_lost_effects
from safevec._inheritance.lost.patches import patched_places
from safevec._inheritance.lost.repeated_imports import warn_of_repeated_imports
from safevec._inheritance.rerun.command_line import arguments_as_typed, changes_the_arguments
from safevec._inheritance.rerun.helper_modules import Helpers, names_of_the_run
from safevec._inheritance.source.harmless import makes_no_setting
from safevec._inheritance.source.needed_modules import imports_anywhere, needed_modules
from safevec._inheritance.source.per_process import PerProcess, find_per_process
from safevec._inheritance.source.running_script import Script, read_launchers, read_script, whole_script
from safevec._inheritance.source.script_analysis import LEARNERS_AND_TOOLS, Effect, Findings
from safevec._inheritance.source.setting_finder import SettingFinder, classes_that_are_looked_for
from safevec._inheritance.source.statements import TopLevel, bound_once, compile_top_level, has_plain_values
from safevec._inheritance.source.syntax import called_name, package_of, without_main_block
from safevec._inheritance.source.users_modules import UsersModules, is_being_imported, loaded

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
    patched: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # See ``patched_places``.
    from_the_rerun: FromTheRerun | None = None  # This is None unless the top level runs again.
    is_checked: bool = False  # There is a script of the user's, and ``rerun_main`` has not turned its checks off.


def plan_script(rerun_main: bool | str, needed: Collection[str], copied_classes: Collection[str]) -> ScriptPlan:
    """Read the running script, and decide.

    ``needed`` are the modules that the environments are known to import. The factories bring ``copied_classes`` along.
    """
    if rerun_main is True:
        return ScriptPlan(whole_script(), from_the_rerun=FromTheRerun())
    script = read_script()
    if script is None:
        return ScriptPlan()
    modules = UsersModules()
    plan = _plan_imports(script, modules)
    if rerun_main is False:
        return plan

    finder = SettingFinder(modules)
    imports = script.imports_outside_main_block()
    per_process = find_per_process(script.statements_so_far(), modules.per_process_among(imports))
    plan.rerun = _top_level_to_rerun(script, per_process, finder)
    if plan.rerun is not None:
        plan.from_the_rerun = FromTheRerun(handed_over_code(script, copied_classes), per_process.variables)
    if plan.rerun is not None and "__main__" in needed:
        needed = [*needed, *imports]  # An entry point names a class of the script, which may use any of its imports.
    needed = needed_modules([*needed, *_imported_by_factories(script, modules.imported_with(imports))], modules)
    warn_of_repeated_imports(needed, modules)
    _plan_helpers(plan, Helpers(modules, finder, needed), imports)
    rerun = [*plan.helpers] if plan.rerun is None else [*plan.helpers, "__main__"]
    plan.lost = find_lost_effects(script, modules, finder, needed, rerun)
    # As with ``SubprocVecEnv``, a launcher does not run again. So what it has patched is compared.
    plan.patched = patched_places([each.tree for each in (script, *read_launchers())])
    if plan.from_the_rerun is not None:
        variables = read_from_the_rerun(script, plan.from_the_rerun, needed, modules)
        if variables:
            plan.patched["__main__"] = variables
    plan.is_checked = True
    return plan


def _plan_imports(script: Script, modules: UsersModules) -> ScriptPlan:
    """Return the plan for workers that run nothing again."""
    for_effect = loaded(script.findings.effect_imports)
    top_levels_calls = [each.path for each in script.effects_so_far() if not each.guarded]
    return ScriptPlan(
        imports=[name for name in for_effect if not is_being_imported(name)],
        imports_before=_imports_before(script.findings.imports),
        import_order=modules.starting_order(script.all_imports()),
        configures_logging="logging.basicConfig" in top_levels_calls,
    )


def _top_level_to_rerun(script: Script, per_process: PerProcess, finder: SettingFinder) -> TopLevel | None:
    """Compile the top level, if it may do something for a worker that the worker cannot take from the trainer."""
    if not (script.is_file and script.is_guarded):
        return None
    statements = script.statements_so_far()
    is_needed = (
        not makes_no_setting(statements)
        or per_process.does_more_than_import()
        or classes_that_are_looked_for(script.variables, "__main__")
    )
    if not is_needed:
        return None
    shared = bound_once(script.tree.body)
    if any(isinstance(node, ast.Call) and called_name(node) in ("globals", "exec") for node in ast.walk(script.tree)):
        shared &= names_of_the_run(statements)  # The main block may have replaced any other, unseen.
    asking = [node for node in statements if _only_asks(node, script.findings, finder)]
    answered = [node for node in asking if has_plain_values(node, shared, script.variables)]
    path = os.path.abspath(script.name)
    top_level = compile_top_level(statements, path, script.variables, per_process.statements, shared, answered)
    if not changes_the_arguments(without_main_block(statements)):
        return top_level  # It sees what a sweep in the main block has put there, as under ``SubprocVecEnv``.
    return top_level._replace(arguments=arguments_as_typed(path, script.variables))


def _imported_by_factories(script: Script, at_top_level: list[str]) -> list[str]:
    """Return the modules that a factory or an environment in the script may import when it is called.

    If only a function has brought a module into the trainer, that function is the trainer's, as ``main`` is.
    """
    definitions = [node for node in ast.walk(script.tree) if isinstance(node, ast.FunctionDef)]
    imports = imports_anywhere(definitions, script.package)
    return [name for name in imports if name in at_top_level or not _is_in_trainer(name)]


def _is_in_trainer(path: str) -> bool:
    """Return whether the trainer has this module, or this name from a module."""
    module, _, name = path.rpartition(".")
    return path in sys.modules or name in getattr(sys.modules.get(module), "__dict__", ())


def _only_asks(statement: ast.stmt, findings: Findings, finder: SettingFinder) -> bool:
    """Return whether this is like ``COMMIT = git_hash()``, which reaches only Python's library and harmless code."""
    effects = [each for each in findings.effects if each.statement_line == statement.lineno]
    return isinstance(statement, ast.Assign | ast.Try) and all(map(finder.is_harmless_call, effects))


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


def _imports_before(modules: list[str]) -> dict[str, list[str]]:
    """For each learner's package that the trainer has, return the script's imports that came before it."""
    light = LEARNERS_AND_TOOLS | sys.stdlib_module_names
    own = [name for name in loaded(modules) if package_of(name) not in light]
    order = in_import_order([*own, *_PARTICULAR_ABOUT_ORDER])
    before = {
        name: [each for each in order[: order.index(name)] if each in own]
        for name in _PARTICULAR_ABOUT_ORDER
        if name in order
    }
    return {name: earlier for name, earlier in before.items() if earlier}
