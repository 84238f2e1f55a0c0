"""Looks after ``sys.argv`` and ``sys.path`` while a top level runs again.

A worker starts with both as the trainer had left them. A top level that takes its own arguments out must find the
command line as it was typed. And what it adds to either list, the trainer has added already.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safevec._inheritance.source.syntax import called_name, executed

_CHANGES_ARGV = re.compile(r"(\w+\.)?argv\.(append|extend|insert|pop|remove|clear)")


def changes_the_arguments(top_level: list[ast.stmt]) -> bool:
    """Return whether these statements change ``sys.argv``, or call one of their functions that does."""
    nodes = list(executed(top_level))
    called = {called_name(node) for node in nodes if isinstance(node, ast.Call)}
    bodies = [node.body for node in nodes if isinstance(node, ast.FunctionDef) and node.name in called]
    for node in [*nodes, *(node for body in bodies for node in executed(body))]:
        is_target = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if is_target and re.match(r"(\w+\.)?argv\b", ast.unparse(node)):
            return True
        if isinstance(node, ast.Call) and _CHANGES_ARGV.fullmatch(ast.unparse(node.func)):
            return True
    return False


def arguments_as_typed(path: str, variables: dict[str, Any]) -> list[str] | None:
    """Return the arguments of the script that has this path and these globals.

    Return None if another program has started it, since that may have given it other arguments.
    """
    for position, word in enumerate(sys.orig_argv[1:], start=1):
        if not word.startswith("-") and sys.orig_argv[position - 1] not in ("-X", "-W"):
            module = getattr(variables.get("__spec__"), "name", "").removesuffix(".__main__")
            is_the_script = word == module or os.path.basename(word) == os.path.basename(path)
            return sys.orig_argv[position + 1 :] if is_the_script else None
    return None


class TrainersLists:
    """Remembers both lists, to put them back."""

    def __init__(self) -> None:
        self._lists = _copies()

    @contextmanager
    def giving_up_what_changes(self) -> Iterator[None]:
        """Leave a list to the worker if this code changes it, as a per-process statement may mean to."""
        before = _copies()
        yield
        self._lists = {name: each for name, each in self._lists.items() if getattr(sys, name) == before[name]}

    def put_back(self) -> None:
        """Restore the lists. A folder that only this process has added to the path goes to its end."""
        if "argv" in self._lists:
            sys.argv[:] = self._lists["argv"]
        if "path" in self._lists:
            trainers = self._lists["path"]
            sys.path[:] = [*trainers, *(folder for folder in sys.path if folder not in trainers)]


def _copies() -> dict[str, list[str]]:
    return {"argv": list(sys.argv), "path": list(sys.path)}
