"""Finds the variables of a script that runs again which an environment may read from that rerun.

A factory brings a copy of the script's variables as the trainer has them. A function that a rerun puts into a registry,
or patches into a library, reads those of the rerun instead, which lack what the main block has assigned. So does a
module that imports ``__main__``.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping

from safevec._inheritance.source.needed_modules import imports_anywhere
from safevec._inheritance.source.running_script import Script
from safevec._inheritance.source.syntax import executed, without_main_block
from safevec._inheritance.source.users_modules import UsersModules, is_own_module

_Definition = ast.FunctionDef | ast.ClassDef


def read_from_the_rerun(script: Script, needed: Iterable[str], modules: UsersModules) -> list[str]:
    """Return the names of these variables. ``needed`` are the modules that environments import."""
    for name in filter(is_own_module, needed):
        if "__main__" in imports_anywhere(modules.read(name).statements, None):
            return sorted(script.variables)
    return _read_by_handed_over_code(script)


def _read_by_handed_over_code(script: Script) -> list[str]:
    statements = without_main_block(script.statements_so_far())
    definitions = {node.name: node for node in executed(statements) if isinstance(node, _Definition)}
    lines_with_effects = {effect.statement_line for effect in script.findings.effects if not effect.guarded}
    waiting = list(_handed_over_by([node for node in statements if node.lineno in lines_with_effects], definitions))
    read: set[str] = set()
    while waiting:
        mentioned = {node.id for node in ast.walk(waiting.pop()) if isinstance(node, ast.Name)}
        waiting += [definitions[name] for name in mentioned - read if name in definitions]
        read |= mentioned
    return sorted(read & script.variables.keys())


def _handed_over_by(statements: list[ast.stmt], definitions: Mapping[str, _Definition]) -> Iterator[ast.AST]:
    """Yield the code that these statements define or name. A function that they call has read its variables by now."""
    nodes = list(executed(statements))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if isinstance(node, _Definition | ast.Lambda):
            yield node
        elif isinstance(node, ast.Name) and node.id in definitions:
            definition = definitions[node.id]
            if node in called and isinstance(definition, ast.FunctionDef):
                others = {name: other for name, other in definitions.items() if name != node.id}
                yield from _handed_over_by(definition.body, others)
            else:
                yield definition
