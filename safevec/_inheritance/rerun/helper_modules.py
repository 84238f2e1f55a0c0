"""Finds what the user's modules do for the environments unasked, so that a worker does not go without it.

A *helper* is a module of the user's that the script imports, and no environment does. Its top level counts as a part of
the script's: a worker runs it again if it may make a setting, and holds back what it does outside the process.
``helper_rerun.py`` is that half. Running all helpers would load the learner, and its data, in every worker.
"""

import ast
import dataclasses
import sys
from collections.abc import Collection

from safevec._inheritance.lost.volatile import CLOCKS, UNIQUE_NAMES
from safevec._inheritance.source.script_analysis import LEARNERS_AND_TOOLS
from safevec._inheritance.source.setting_finder import SettingFinder
from safevec._inheritance.source.statements import TopLevel, bound_once, compile_top_level
from safevec._inheritance.source.syntax import called_name, executed, names_bound_by, package_of
from safevec._inheritance.source.users_modules import UsersModules, is_being_imported, is_own_module, loaded

_LISTINGS = frozenset({"listdir", "scandir", "glob", "iterdir", "exists"})


@dataclasses.dataclass
class ModulesWithSettings:
    """What a worker must import if it does not run the script again."""

    for_effect: list[str] = dataclasses.field(default_factory=list)  # These are helpers, and libraries that they load.
    # The environments import these anyway. They make settings, so their place in the order of imports matters.
    needed: list[str] = dataclasses.field(default_factory=list)


class Helpers:
    """Chooses the helpers that run again, and compiles them. ``needed`` are the modules that environments import."""

    def __init__(self, modules: UsersModules, finder: SettingFinder, needed: Collection[str]) -> None:
        self._modules = modules
        self._finder = finder
        self._needed = needed

    def with_settings(self, scripts_imports: list[str]) -> ModulesWithSettings:
        """Find the modules that may make a setting, among these and all that they import."""
        found = ModulesWithSettings()
        for name in self._modules.imported_with(scripts_imports):
            if is_being_imported(name):
                continue
            is_helper = name not in self._needed
            if is_helper:
                found.for_effect += self._libraries_for_effect(name)
            if self._finder.may_make_a_setting(name):
                (found.for_effect if is_helper else found.needed).append(name)
        return found

    def top_levels(self, workers_imports: list[str]) -> dict[str, TopLevel]:
        """Return the statements of each helper that a worker reaches through these imports."""
        reached = self._modules.imported_with(workers_imports)
        return {name: self._top_level(name) for name in reached if name not in self._needed}

    def _libraries_for_effect(self, name: str) -> list[str]:
        """Return the installed modules that this one imports only for what the import does."""
        module = self._modules.read(name)
        # With `as`, an unused import is only left over. With `from`, the module passes the name on.
        aliases = [alias for node in module.statements if isinstance(node, ast.Import) for alias in node.names]
        unused = {alias.name for alias in aliases if alias.asname is None} & set(module.findings.effect_imports)
        libraries = [each for each in unused if package_of(each) not in LEARNERS_AND_TOOLS and not is_own_module(each)]
        return loaded(libraries)

    def _top_level(self, name: str) -> TopLevel:
        variables = vars(sys.modules[name])
        statements = self._modules.read(name).statements
        lines_with_settings = {effect.statement_line for effect in self._finder.settings(name)}
        return compile_top_level(
            statements,
            variables["__file__"],
            variables,
            per_process=self._modules.per_process(name).statements,
            shared_names=bound_once(statements) & names_of_the_run(statements),
            without_settings=[node for node in statements if node.lineno not in lines_with_settings],
        )


def names_of_the_run(statements: list[ast.stmt]) -> set[str]:
    """Return the variables that are made from a clock or from what is on the disk, as a run's folder is.

    A temporary folder or a random name is left out. It is meant to be one process's own, and an environment may import
    this module after all.
    """
    names = set()
    calls_of: dict[str | None, set[str | None]] = {}  # This has what each of the module's functions calls.
    for statement in statements:
        calls = {called_name(node) for node in ast.walk(statement) if isinstance(node, ast.Call)}
        calls = calls.union(*(calls_of.get(name, ()) for name in calls))
        if isinstance(statement, ast.FunctionDef):
            calls_of[statement.name] = calls
        elif calls & (CLOCKS | _LISTINGS) and not calls & {*UNIQUE_NAMES, "randint"}:
            names.update(names_bound_by(executed([statement])))
    return names
