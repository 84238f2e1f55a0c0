"""Reads the source of the user's modules that the trainer has imported, and follows their imports."""

import ast
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from safevec._inheritance.own_modules import file_of, is_own
from safevec._inheritance.source.per_process import PerProcess, find_per_process
from safevec._inheritance.source.script_analysis import LEARNERS_AND_TOOLS, Findings, analyse
from safevec._inheritance.source.syntax import package_of, without_main_block


class Module(NamedTuple):
    """What was read from one of the user's modules."""

    statements: list[ast.stmt]
    findings: Findings
    imports: list[str]  # Its top level imports these, in this order.


class UsersModules:
    """Reads each of the user's modules once."""

    def __init__(self) -> None:
        self._modules: dict[str, Module] = {}
        self._per_process: dict[str, PerProcess] = {}

    def read(self, name: str) -> Module:
        """Return what this module's top level has, apart from its main block."""
        if name not in self._modules:
            tree = parse(own_source(name))
            statements = without_main_block(tree.body) if tree else []
            findings = analyse(ast.Module(statements, []), sys.modules[name].__package__)
            imports = loaded([*packages_around(name), *findings.imports])
            self._modules[name] = Module(statements, findings, imports)
        return self._modules[name]

    def imported_with(self, names: Iterable[str]) -> list[str]:
        """Return the user's modules among these, and all of the user's that they import, directly or not."""
        found: dict[str, None] = {}
        waiting = _with_packages(names)
        while waiting:
            name = waiting.pop()
            if name in found or not is_own_module(name):
                continue
            found[name] = None
            waiting += self.read(name).imports
        return list(found)

    def starting_order(self, scripts_imports: list[str]) -> list[str]:
        """Return all of the trainer's modules, with each of the user's at the place where its import began.

        ``sys.modules`` has them where their imports ended. In that order, a module that first makes a setting and then
        imports another would come too late.
        """
        ends = {name: place for place, name in enumerate(list(sys.modules))}
        starts: dict[str, tuple[int, int]] = {}  # Each has the place that it follows, and a number to break a tie.

        def follow(imports: list[str], reached: int, end: int) -> None:
            for name in _with_packages(imports):
                # A module that ended outside this stretch was imported by some other statement.
                if not reached < ends.get(name, -1) < end:
                    continue
                if is_own_module(name):
                    starts[name] = reached, len(starts) + 1
                    follow(self.read(name).imports, reached, ends[name])
                reached = ends[name]

        follow(scripts_imports, -1, len(ends))
        return sorted(ends, key=lambda name: starts.get(name, (ends[name], 0)))

    def per_process(self, name: str) -> PerProcess:
        """Return what differs by process in this module."""
        if name not in self._per_process:
            self._per_process[name] = PerProcess()  # This is the answer for a module that imports this one in turn.
            module = self.read(name)
            self._per_process[name] = find_per_process(module.statements, self.per_process_among(module.imports))
        return self._per_process[name]

    def per_process_among(self, names: list[str]) -> dict[str, PerProcess]:
        """Return what differs by process in each of the user's modules among these."""
        return {name: self.per_process(name) for name in names if is_own_module(name)}


def parse(source: str) -> ast.Module | None:
    """Return the tree of some source code, or None if it is no valid Python."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given the source's warnings already.
        compile(source, "", "exec", dont_inherit=True)  # This refuses more than ``ast.parse`` does.
        return ast.parse(source)
    return None


def parse_file(path: str) -> ast.Module | None:
    """Return the tree of a source file, or of a notebook's cell. One that cannot be read gives an empty tree."""
    return parse("".join(linecache.getlines(path)))


def loaded(modules: list[str]) -> list[str]:
    """Return those that the trainer did import. The others lie on a branch that was not taken."""
    return [name for name in modules if sys.modules.get(name) is not None]


def is_own_module(module: str) -> bool:
    """Return whether the trainer has imported this module from a source file of the user's."""
    path = file_of(sys.modules.get(module))
    is_source = path is not None and path.endswith(".py") and is_own(path)
    return is_source and package_of(module) not in (*LEARNERS_AND_TOOLS, "__main__")


def lies_in_own_module(path: str) -> bool:
    """Return whether this dotted path leads into one of the user's modules."""
    return any(map(is_own_module, packages_around(path)))


def split_at_module(path: str) -> tuple[str, str] | None:
    """Return the innermost module on this dotted path that the trainer has imported, and the rest of the path."""
    homes = [name for name in packages_around(path) if name in sys.modules]
    return (homes[-1], path.removeprefix(f"{homes[-1]}.")) if homes else None


def is_being_imported(module: str) -> bool:
    """Return whether this module's top level is still running. It is then the one that makes the environments."""
    return getattr(getattr(sys.modules[module], "__spec__", None), "_initializing", False)


def own_source(module: str) -> str:
    """Return the source of one of the user's modules, and nothing for any other."""
    return "".join(linecache.getlines(str(sys.modules[module].__file__))) if is_own_module(module) else ""


def packages_around(module: str) -> Iterator[str]:
    """Yield the packages that this module lies in, the outermost first."""
    parts = module.split(".")
    for length in range(1, len(parts)):
        yield ".".join(parts[:length])


def _with_packages(modules: Iterable[str]) -> list[str]:
    return [each for name in modules for each in (*packages_around(name), name)]
