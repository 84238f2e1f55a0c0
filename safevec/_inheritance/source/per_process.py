"""Finds the top-level statements that give each process something else, such as ``if __name__ != "__main__":``.

``rerun/own_settings.py`` keeps what they set in a worker.
"""

import ast
import dataclasses
from collections.abc import Mapping

from safevec._inheritance.source.syntax import called_name, executed, is_guard, names_bound_by

_ASK_FOR_THE_PROCESS = ("getpid", "current_process", "parent_process")


@dataclasses.dataclass
class PerProcess:
    """What differs by process in the script or in a module."""

    statements: list[ast.stmt] = dataclasses.field(default_factory=list)
    variables: set[str] = dataclasses.field(default_factory=set)  # These are like ``PID = os.getpid()``.
    functions: set[str] = dataclasses.field(default_factory=set)  # These are like ``def is_worker():``.

    def does_more_than_import(self) -> bool:
        """Return whether any of the statements differs by itself, and not by a module that it imports."""
        return not all(isinstance(each, ast.Import | ast.ImportFrom) for each in self.statements)


def find_per_process(top_level: list[ast.stmt], imported: Mapping[str, PerProcess]) -> PerProcess:
    """Find the statements that only workers reach, ask which process runs them, or use the answer.

    ``imported`` has the same for each of the user's modules that they import.
    """
    own_names = names_bound_by(executed(top_level))
    found = PerProcess(functions=set(_ASK_FOR_THE_PROCESS))
    for module in imported.values():
        found.variables |= module.variables.difference(own_names)
        found.functions |= module.functions
    modules = {_last_part(name) for name, module in imported.items() if module.statements}

    def differs(node: ast.AST) -> bool:
        match node:
            case ast.Compare():
                return any(getattr(side, "id", None) == "__name__" for side in [node.left, *node.comparators])
            case ast.Call():
                return called_name(node) in found.functions
            case ast.Name(id=name) | ast.Attribute(attr=name):
                return name in found.variables
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                return _last_part(name) in modules
        return False

    for statement in top_level:
        if isinstance(statement, ast.If) and is_guard(statement.test):
            found.statements += statement.orelse
        elif any(map(differs, executed([statement]))):
            found.statements.append(statement)
            found.variables.update(names_bound_by(executed([statement])))
        elif isinstance(statement, ast.FunctionDef) and any(map(differs, ast.walk(statement))):
            found.functions.add(statement.name)
    return found


def _last_part(module: str) -> str:
    return module.rpartition(".")[2]
