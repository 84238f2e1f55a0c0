"""Warns if a module that a factory imports replaces a registration or a gin binding of the trainer's.

A factory may import a module only when it runs, as ``gymnasium.make`` does for an entry point. That module then makes
its settings again, over those that were carried. Where the two differ, either the script has changed the trainer's, or
the module means each worker to have its own. Nobody can see which, so the user is told.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from safevec._inheritance.carried.gin_bindings import BindingsWatch
from safevec._inheritance.carried.registry import SpecsWatch
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.values import summary_of
from safevec._system.imports import before_import, when_imported

_MOST_SHOWN = 3


def watch_late_imports(modules: Iterable[str], warn_once: Callable[[str, str], None]) -> None:
    """Watch the import of each of these modules, which the trainer has imported too."""
    named: set[str] = set()  # One import may lie inside another.

    def before(module: str) -> None:
        when_imported(module, partial(after, module, SpecsWatch(), BindingsWatch()))

    def after(module: str, specs: SpecsWatch, bindings: BindingsWatch, _module: object) -> None:
        replaced = [*specs.replaced(), *bindings.replaced()]
        changed = [name for name in _names_of_the_unequal(replaced) if name not in named]
        named.update(changed)
        if changed:
            warn_once(f"late import {module}", _warning(module, changed))

    for module in modules:
        before_import(module, partial(before, module))


def _names_of_the_unequal(replaced: list[tuple[str, Any, Any]]) -> Iterator[str]:
    own = own_modules() if replaced else {}
    for name, earlier, present in replaced:
        with suppress(Exception):  # A look at the user's values must not make an import fail.
            if summary_of(earlier, own.__contains__) != summary_of(present, own.__contains__):
                yield name


def _warning(module: str, changed: list[str]) -> str:
    return (
        f"workers import {module} only when a factory needs it, and it then replaces the trainer's "
        f"{', '.join(changed[:_MOST_SHOWN])} by other values. To give all environments the trainer's, pass "
        f"inherit=['{module}']. If each worker is meant to have its own, pass rerun_main=False."
    )
