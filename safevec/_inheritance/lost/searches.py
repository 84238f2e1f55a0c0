"""Warns of copied code that finds the script's definitions without naming them. A copy brings only those it names."""

import sys
from types import FunctionType

from safevec._inheritance.functions import names_used_by
from safevec._inheritance.own_modules import is_own
from safevec._inheritance.source.users_modules import is_own_module
from safevec._system.imports import module_of
from safevec._transport.class_copies import variables_copied_with
from safevec._warnings import warn


def warn_of_searches(copied: list[FunctionType], has_rerun: bool) -> None:
    """Read the user's functions among these. A worker that runs the script again has all of its definitions."""
    for code in [each.__code__ for each in copied if is_own(each.__code__.co_filename)]:
        names = names_used_by(code)
        place = f"{code.co_filename}, line {code.co_firstlineno}: `{code.co_name}`"
        if "globals" in names:
            warn(
                f"{place} uses globals(), which in a worker has only the names that the factories' code mentions. "
                "Look the value up in a dict of your own."
            )
        if not has_rerun and _misses_definitions(names, copied):
            warn(
                f"{place} searches for classes or functions, and a worker has only those of the script that the "
                "factories' code mentions. Move them into a module, or name them in a list."
            )


def _misses_definitions(names: set[str], copied: list[FunctionType]) -> bool:
    """Return whether code that uses these names searches for definitions which do not come along."""
    takes_the_script = {"modules", "__name__"} <= names  # That is ``sys.modules[__name__]``.
    lists_members = not names.isdisjoint(("getmembers", "vars", "dir"))
    if takes_the_script and lists_members:
        return True
    return "__subclasses__" in names and _has_subclass_outside(copied)


def _has_subclass_outside(functions: list[FunctionType]) -> bool:
    """Return whether the script has a subclass of one of the user's classes, which these functions do not mention."""
    mentioned = variables_copied_with(functions)
    others = [each for name, each in vars(sys.modules["__main__"]).items() if name not in mentioned]
    classes = [each for each in others if issubclass(type(each), type) and module_of(each) == "__main__"]
    homes = {module_of(base) for each in classes for base in each.__bases__}
    return "__main__" in homes or any(map(is_own_module, homes))
