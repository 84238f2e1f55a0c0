"""Acts on a module once it is imported, without importing it, and finds modules that lie on no path."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any, TypeVar

from safevec.stored import _stored

T = TypeVar("T")

_callbacks: dict[str, list[Callable[[Any], object]]] = {}
_preparations: dict[str, list[Callable[[], None]]] = {}
_files: dict[str, str | None] = {}
_executors: dict[str, Callable[[ModuleType], None]] = {}
_surroundings: list[Callable[[str], AbstractContextManager[None]]] = []
_search_path_wins = False


@_stored
def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Call ``callback(module)`` now, or else at the end of the module's import, before the importing code goes on."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        _callbacks.setdefault(name, []).append(callback)
        _install()


def before_import(name: str, prepare: Callable[[], None]) -> None:
    """Call ``prepare`` just before a module is imported, if it ever is."""
    _preparations.setdefault(name, []).append(prepare)
    _install()


def find_in_files(files: dict[str, str]) -> None:
    """Have these modules come from these files, as they do under pytest's importlib mode or
    ``spec_from_file_location``.
    """
    for name in files:
        while name := name.rpartition(".")[0]:
            _files.setdefault(name, None)  # This package may exist in name only.
    _files.update(files)
    _install()


def prefer_the_search_path() -> None:
    """From now on, use the files given to ``find_in_files`` only for modules that are not on ``sys.path``."""
    global _search_path_wins
    _search_path_wins = True


def execute_with(executors: dict[str, Callable[[ModuleType], None]]) -> None:
    """Have each of these modules filled by a function in place of its own code. This replaces any earlier call."""
    _executors.clear()
    _executors.update(executors)
    _install()


@contextmanager
def surrounding_imports(context_for: Callable[[str], AbstractContextManager[None]]) -> Iterator[None]:
    """For the length of a ``with`` block, run each Python source file that is imported inside ``context_for(path)``."""
    _surroundings.append(context_for)
    _install()
    try:
        yield
    finally:
        _surroundings.remove(context_for)


def _install() -> None:
    if _Finder not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, _Finder)


class _Finder:
    """An entry of ``sys.meta_path``. It lets the other finders do the finding, and only amends their answer."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        """Return the module's spec, or None to leave a module alone."""
        for prepare in _preparations.pop(name, ()):
            prepare()
        is_watched = name in _callbacks or name in _executors
        if not is_watched and not _surroundings and name not in _files:
            return None
        others: list[Any] = [finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec")]  # type: ignore[comparison-overlap]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if name in _files:
            spec = _in_the_given_file(name, spec)
        is_surrounded = spec is not None and _surroundings and type(spec.loader) is importlib.machinery.SourceFileLoader
        if spec is not None and hasattr(spec.loader, "exec_module") and (is_watched or is_surrounded):
            spec.loader = _Announcing(spec.loader)
        return spec


def _in_the_given_file(
    name: str, found: importlib.machinery.ModuleSpec | None
) -> importlib.machinery.ModuleSpec | None:
    """Return the spec for a module of ``find_in_files``. ``found`` is what the usual search gives."""
    file = _files[name]
    if file is None:
        return found or importlib.machinery.ModuleSpec(name, None, is_package=True)
    if found is not None and found.origin == file:
        return found
    if found is not None and _search_path_wins:
        _executors.pop(name, None)  # It is another module, with code of its own.
        return found
    return (importlib.util.spec_from_file_location(name, file) if os.path.isfile(file) else None) or found


class _Announcing:
    """Wraps a module's loader, and calls the callbacks when the module has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        """Run the module, which sees only its real loader."""
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._loader
        execute = _executors.pop(spec.name, self._loader.exec_module)
        with ExitStack() as contexts:
            for context_for in _surroundings:
                contexts.enter_context(context_for(str(spec.origin)))
            execute(module)
        for callback in _callbacks.pop(spec.name, ()):
            callback(sys.modules.get(spec.name, module))


def once_per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of one class. Unlike ``functools.cache``, this keeps a signature that mypy accepts."""
    return functools.cache(function)


def module_of(thing: Any) -> str:
    """Return the name of a class's or a function's module. Some native classes, such as SWIG's, have none."""
    return usual_name(str(getattr(thing, "__module__", "")))


def usual_name(module: str) -> str:
    """Return ``__main__`` for the script, which has another name in a process that has run it again."""
    return "__main__" if module == "__mp_main__" else module
