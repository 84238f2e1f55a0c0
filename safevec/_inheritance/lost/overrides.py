"""Finds the values in a module that the user's code may replace, as ``--seed`` replaces ``SEED = int(time.time())``.

A value from a clock differs in each process though nobody has set it, and so gets no warning. If it is only a default,
that would hide a lost setting. Things are matched by their last name, since code reaches them in many ways.
"""

import ast
from collections.abc import Callable, Iterator
from typing import NamedTuple

from safevec._inheritance.source.syntax import called_name

_OWN_OBJECT = ("self", "cls")


class Overrides(NamedTuple):
    """What some code may replace in a module."""

    module: str
    names: set[str]  # It assigns to a variable, an attribute or an item of this name.
    holders: set[str]  # It may assign to any part of these, as ``CONFIG.update(...)`` does.

    def reach(self, path: str) -> bool:
        """Return whether the value at this dotted path in the module may be replaced."""
        *around, last = path.split(".")
        holders = [_last_part(self.module), *around]
        if around:  # Whatever holds the value may be the object that a method changes.
            holders += _OWN_OBJECT
        is_assigned = not self.names.isdisjoint([*around, last])
        return is_assigned or not self.holders.isdisjoint(holders)


def find_overrides(
    module: str, tree: ast.Module, others: list[ast.Module], is_volatile: Callable[[ast.AST], bool]
) -> Overrides:
    """Read a module's functions, and the user's other files. Assigning a volatile value overrides nothing."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    names = {_last_name(target) for function in functions for target in _targets(function, is_volatile)}
    holders = {name for function in functions for name in _open_holders(function)}
    if "globals()" in holders:
        holders.add(_last_part(module))
    for other in others:  # Their methods change objects of their own classes, and none of this module's.
        names.update(_last_name(target) for target in _targets(other, is_volatile) if not _is_own_attribute(target))
        holders.update(name for name in _open_holders(other) if name not in _OWN_OBJECT)
    return Overrides(module, names, holders)


def _is_own_attribute(target: ast.expr) -> bool:
    return isinstance(target, ast.Attribute) and ast.unparse(target.value) in _OWN_OBJECT


def _targets(code: ast.AST, is_volatile: Callable[[ast.AST], bool]) -> Iterator[ast.expr]:
    """Yield what this code assigns to, apart from local variables."""
    nodes = list(ast.walk(code))
    global_names = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    for node in nodes:
        if not isinstance(node, ast.Assign) or is_volatile(node.value) or ast.unparse(node.value) == "None":
            continue
        # A tuple of targets, as in `a, b = ...`, has them in ``elts``.
        targets = [each for whole in node.targets for each in getattr(whole, "elts", [whole])]
        for target in targets:
            if not isinstance(target, ast.Name) or target.id in global_names:
                yield target


def _open_holders(code: ast.AST) -> Iterator[str]:
    """Yield the things in which this code assigns to a part whose name it computes."""
    for node in ast.walk(code):
        if isinstance(node, ast.Assign):
            items = [each for each in node.targets if isinstance(each, ast.Subscript)]
            yield from (_last_name(each.value) for each in items if not isinstance(each.slice, ast.Constant))
        elif isinstance(node, ast.Call):
            yield from (_last_name(each.value) for each in node.keywords if each.arg == "namespace")  # From argparse.
            if called_name(node) == "setattr" and node.args:
                yield _last_name(node.args[0])
            elif called_name(node) == "update" and isinstance(node.func, ast.Attribute):
                yield _last_name(node.func.value)


def _last_name(node: ast.expr) -> str:
    """Return ``seed`` for ``config.seed``, ``config["seed"]``, ``seed.__dict__`` and ``vars(seed)``."""
    match node:
        case ast.Attribute(holder, "__dict__") | ast.Call(ast.Name("vars"), [holder]):
            return _last_name(holder)
        case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(name)):
            return str(name)
    return ast.unparse(node)


def _last_part(module: str) -> str:
    return module.rpartition(".")[2]
