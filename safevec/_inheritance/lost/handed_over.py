"""Finds the code and the variables of a script that runs again which an environment may take from that rerun.

A factory brings a copy of the script's variables as the trainer has them. A function that a rerun puts into a registry,
or patches into a library, reads those of the rerun instead, which lack what the main block has assigned. So does a
module that imports ``__main__``, and the class of an entry point such as ``"__main__:Env"``.
"""

import ast
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import gymnasium

from safevec._inheritance.carried.registry import registered_from_script
from safevec._inheritance.lost.lost_effects import value_at
from safevec._inheritance.source.changes import globals_in
from safevec._inheritance.source.needed_modules import imports_anywhere
from safevec._inheritance.source.running_script import Script
from safevec._inheritance.source.setting_finder import classes_that_are_looked_for
from safevec._inheritance.source.syntax import executed, lies_in, names_bound_by, names_mentioned_in, without_main_block
from safevec._inheritance.source.users_modules import UsersModules, is_own_module

_Definition = ast.FunctionDef | ast.ClassDef
_FINDING_BY_NAME = ("globals", "eval")  # These may read any variable.
_TAKING_HANDLERS = ("atexit", "signal")  # A rerun drops what is given to these.
_COMPILERS = ("numba", "jax.jit", "jax.vmap")  # These return a new function, which the factories bring as any other.


class FromTheRerun(NamedTuple):
    """What is known of a worker's own run of the script's top level."""

    handed_over: Collection[ast.AST] = ()  # See ``handed_over_code``.
    per_process: Collection[str] = ()  # These variables differ by process.

    def mentioned(self) -> set[str]:
        """Return the names that the handed-over code mentions, and those of its classes."""
        names = {name for code in self.handed_over for name in names_mentioned_in(code)}
        return names | {code.name for code in self.handed_over if isinstance(code, ast.ClassDef)}

    def meant_to_be_alike(self) -> set[str]:
        """Return those of these names that the script does not make per-process on purpose."""
        return self.mentioned().difference(self.per_process)


def read_from_the_rerun(script: Script, rerun: FromTheRerun, needed: Iterable[str], modules: UsersModules) -> list[str]:
    """Return the names of these variables. ``needed`` are the modules that environments import."""
    imports = [imports_anywhere(modules.read(name).statements, None) for name in filter(is_own_module, needed)]
    if any("__main__" in each for each in imports):
        return sorted(script.variables)
    if registered_from_script():
        return sorted(_used_outside_the_main_block(script))
    return sorted(rerun.mentioned() & script.variables.keys())


def _used_outside_the_main_block(script: Script) -> set[str]:
    """Return the script's variables, without those that are only the main block's own, such as ``n_envs``."""
    statements = without_main_block(script.tree.body)
    nodes = [node for statement in statements for node in ast.walk(statement)]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)]
    used = {node.id for node in executed(statements) if isinstance(node, ast.Name)}
    used |= {node.name for node in executed(statements) if isinstance(node, _Definition)}
    used |= {name for function in functions for name in globals_in(function)}
    if not used.isdisjoint(_FINDING_BY_NAME):
        return set(script.variables)
    return used & script.variables.keys()


def handed_over_code(script: Script, copied_classes: Collection[str]) -> list[ast.AST]:
    """Return the functions and classes that the top level hands to another module, and those that they mention.

    The classes that the factories bring are left out, since the rerun's are filled in from those.
    """
    statements = without_main_block(script.statements_so_far())
    definitions = {node.name: node for node in executed(statements) if isinstance(node, _Definition)}
    effects = [each for each in script.findings.effects if not each.guarded and _may_keep_code(each.path)]
    lines = {effect.statement_line for effect in effects}
    handed = _handed_over_by([node for node in statements if node.lineno in lines], definitions)
    waiting = [node for node in handed if not _is_running(node, script)]
    found_by_others = [*_found_by_their_base(script), *sorted(registered_from_script())]
    waiting += [definitions[name] for name in found_by_others if name in definitions]
    found: list[ast.AST] = []
    while waiting:
        node = waiting.pop()
        if node not in found and getattr(node, "name", None) not in copied_classes:
            found.append(node)
            mentioned = names_mentioned_in(node)
            waiting += [definitions[name] for name in mentioned & definitions.keys()]
            waiting += _held_by(mentioned, statements, definitions)
    return found


def _held_by(variables: set[str], statements: list[ast.stmt], definitions: Mapping[str, _Definition]) -> list[ast.AST]:
    """Return the code that these variables may hold, as after ``reward = partial(scaled, 2)``."""
    assignments = [node for node in executed(statements) if isinstance(node, ast.Assign)]
    theirs = [node for node in assignments if not variables.isdisjoint(names_bound_by(node.targets))]
    return list(_handed_over_by([*theirs], definitions))


def _found_by_their_base(script: Script) -> list[str]:
    """Return the names of the script's classes that an environment may use without mentioning them."""
    if any(isinstance(node, ast.Attribute) and node.attr == "__subclasses__" for node in ast.walk(script.tree)):
        return [node.name for node in script.tree.body if isinstance(node, ast.ClassDef) and node.bases]
    return classes_that_are_looked_for(script.variables, "__main__")


def _is_running(code: ast.AST, script: Script) -> bool:
    """Return whether this is making the environments. A decorator such as Hydra's hands ``main`` to no environment."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is script.variables]
    return isinstance(code, ast.FunctionDef) and any(frame.f_code.co_name == code.name for frame in frames)


def _may_keep_code(path: str) -> bool:
    """Return whether the function at this dotted path may keep what it is given, for an environment to use."""
    # The trainer's registry replaces the rerun's, also if the script has this name from a module of the user's.
    is_carried = value_at(path) is gymnasium.register
    return not is_carried and not lies_in(path, (*_TAKING_HANDLERS, *_COMPILERS))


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
