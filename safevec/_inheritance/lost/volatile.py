"""Finds the names in a module whose values differ from process to process though nobody has set them.

Those are what the module takes from a clock, from entropy or from its process, and its caches. Nobody can see
afterwards what a value was at the trainer's import, so this has to be read from the source.
"""

import ast
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from safevec._inheritance.lost.overrides import Overrides, find_overrides
from safevec._inheritance.own_modules import is_own, own_modules
from safevec._inheritance.source.needed_modules import imports_anywhere
from safevec._inheritance.source.syntax import called_name, executed, lies_in, module_named_by, package_of
from safevec._inheritance.source.users_modules import is_own_module, own_source, parse_file
from safevec._inheritance.values import CACHE_NAME

# Each of these is the last name of a function.
CLOCKS = frozenset({"time", "time_ns", "strftime", "now", "utcnow", "today", "localtime", "gmtime", "ctime"})
UNIQUE_NAMES = frozenset({"mkdtemp", "mkstemp", "mktemp", "uuid1", "uuid4", "token_hex", "urandom"})
_TIMERS = ("monotonic", "perf_counter", "process_time")
_OF_THE_PROCESS = ("getpid", "getppid", "current_process", "get_ident", "id", "env_context", "fileno")
_OF_THE_MACHINE = ("gethostname", "getsockname", "cpu_count")
_SOURCES = frozenset({*CLOCKS, *UNIQUE_NAMES, *_TIMERS, *_OF_THE_PROCESS, *_OF_THE_MACHINE})
# These match a function's dotted path.
_RANDOM_NAME = re.compile(r"(^|\.)(token_\w+|\w*Temporary\w+)$")
_DESCRIPTOR = re.compile(r"^os\.(open|dup|pipe)$")
_DRAW = re.compile(r"(^|\.)random\.(?!default_rng$|RandomState$|SeedSequence$)")
_HOLDERS = ("dict", "SimpleNamespace", "Namespace", "EasyDict")
_REPORTS = ("print", "debug", "info", "warn", "warning")


class Volatile(NamedTuple):
    """Such names at a module's top level. A class's attribute or a dict's item is given as ``holder.name``."""

    from_sources: set[str]
    caches: set[str]
    overrides: Overrides | None = None

    def is_from_a_source(self, path: str) -> bool:
        """Return whether this value lies in ``from_sources``, and is no part of it that some code may replace."""
        return lies_in(path, self.from_sources) and not (self.overrides is not None and self.overrides.reach(path))


def as_dotted(expression: str) -> str:
    """Write ``CONFIG['log']`` as ``CONFIG.log``."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", expression)


def volatile_names(module: str, follows_imports: bool = True) -> Volatile:
    """Read this module's source. A default that the user's code may replace is left out."""
    tree = _tree_of(module)
    if tree is None:
        return Volatile(set(), set())
    imported = _imported(tree, module) if follows_imports else set()
    from_sources = _from_sources(tree, imported)
    if not from_sources:  # Then no other file need be parsed.
        return Volatile(set(), _caches(tree))
    script = _tree_of("__main__")
    if script is not None and _seeds_before_an_import(script):
        # The trainer's draws are then meant to repeat, so a worker's must be the same.
        from_sources = _from_sources(_WithoutDraws().visit(tree), imported)
    others = [each for each in (script, *_trees_that_mention(module)) if each is not None]
    overrides = find_overrides(module, tree, others, lambda value: _uses_source(value, set()))
    return Volatile({path for path in from_sources if not overrides.reach(path)}, _caches(tree), overrides)


def drawn_names(module: str) -> set[str]:
    """Return those of a module's volatile names that come from a random draw, or from a seed that differs each time."""
    tree = _tree_of(module)
    if tree is None:
        return set()
    from_any_source = _from_sources(tree, set())  # This comes first, since the next line changes the tree.
    from_other_sources = _from_sources(_WithoutDrawsOrSeeds().visit(tree), set())
    return from_any_source - from_other_sources


def _seeds_before_an_import(script: ast.Module) -> bool:
    """Return whether a call such as ``set_seed(0)`` stands above an import of one of the user's modules."""
    nodes = list(ast.walk(script))
    seeds = [node.lineno for node in nodes if isinstance(node, ast.Call) and "seed" in (called_name(node) or "")]
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    later = [node for node in imports if any(line < node.lineno for line in seeds)]
    return any(map(is_own_module, imports_anywhere(later, sys.modules["__main__"].__package__)))


class _WithoutDraws(ast.NodeTransformer):
    """Puts a constant in the place of each draw from a global generator."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """See the class."""
        return ast.Constant(0) if _DRAW.search(ast.unparse(node.func)) else self.generic_visit(node)


class _WithoutDrawsOrSeeds(_WithoutDraws):
    """Also leaves out each assignment such as ``SEED = int(time.time())``."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """See the class."""
        is_a_seed = any("seed" in ast.unparse(target).lower() for target in node.targets)
        return ast.Pass() if is_a_seed else self.generic_visit(node)


def _trees_that_mention(module: str) -> list[ast.Module | None]:
    word = module.rpartition(".")[2]
    return [_tree_of(name) for name in own_modules() if name != module and word in own_source(name)]


def _tree_of(module: str) -> ast.Module | None:
    path = getattr(sys.modules.get(module), "__file__", None)
    return parse_file(path) if path and is_own(path) else None


def _imported(tree: ast.Module, module: str) -> set[str]:
    """Return the volatile names that this module takes from another of the user's."""
    names: set[str] = set()
    package = getattr(sys.modules.get(module), "__package__", None)
    for node in tree.body:
        if isinstance(node, ast.ImportFrom):
            homes = filter(is_own_module, [module_named_by(node, package)])
            theirs = {name for home in homes for name in volatile_names(home, follows_imports=False).from_sources}
            for alias in node.names:
                parts = [path.removeprefix(alias.name) for path in theirs if lies_in(path, [alias.name])]
                names.update((alias.asname or alias.name) + part for part in parts)
            if node.names[0].name == "*":
                names |= theirs
    return names


def _from_sources(tree: ast.Module, imported: set[str]) -> set[str]:
    names = set(imported)
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef) and _uses_source(statement, names):
            names.update(_results_from_sources(statement, names))
        elif isinstance(statement, ast.ClassDef):
            attributes: set[str] = set()
            for part in statement.body:  # An attribute may be made from an earlier one.
                attributes.update(_attributes_from_sources(part, names | attributes))
            names.update(f"{statement.name}.{name}" for name in attributes)
        else:
            names.update(_assigned_from_sources([statement], names))
    return names


def _results_from_sources(function: ast.FunctionDef, volatile: set[str]) -> list[str]:
    """Return the volatile parts of this function's result, under its name. A loader may only time itself."""
    *body, last = function.body
    if not (isinstance(last, ast.Return) and isinstance(last.value, ast.Name)):
        return [function.name]
    result = last.value.id
    local: set[str] = set()
    for statement in body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            local.update(_assigned_from_sources([statement], volatile | local))
        elif _uses_source(statement, volatile | local) and not _only_reports(statement):
            return [function.name]
    if _uses_source(last, volatile) or _uses_source(function.args, volatile):
        return [function.name]
    return [function.name + path.removeprefix(result) for path in local if lies_in(path, [result])]


def _only_reports(statement: ast.stmt) -> bool:
    """Return whether this prints or logs, and so passes no value on to the function's result."""
    match statement:
        case ast.Expr(ast.Call() as call):
            return called_name(call) in _REPORTS
        case ast.If(_, body, otherwise):
            return all(map(_only_reports, [*body, *otherwise]))
    return False


def _attributes_from_sources(part: ast.stmt, volatile: set[str]) -> list[str]:
    """Return the volatile attributes that this part of a class's body gives to the class, or to each new object."""
    if isinstance(part, ast.FunctionDef) and part.name in ("__init__", "__post_init__"):
        paths = _assigned_from_sources(part.body, volatile)
        prefix = f"{part.args.args[0].arg}." if part.args.args else "self."
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    return _assigned_from_sources([part], volatile)


def _assigned_from_sources(statements: list[ast.stmt], volatile: set[str]) -> list[str]:
    assignments = [node for node in executed(statements) if isinstance(node, ast.Assign | ast.AnnAssign) and node.value]
    paths = []
    for node in assignments:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            is_single = isinstance(target, ast.Name | ast.Subscript | ast.Attribute)
            for path in [as_dotted(ast.unparse(target))] if is_single else _stored_in(target):
                paths += _volatile_parts(path, node.value, volatile)
    return paths


def _volatile_parts(path: str, value: Any, volatile: set[str]) -> list[str]:
    """Return the paths of this value's volatile parts. One item with the time in it must not hide a whole dict."""
    if not _uses_source(value, volatile):
        return []
    if isinstance(value, ast.Call) and not any(_uses_source(each, volatile) for each in (*value.args, *value.keywords)):
        of_class = f"{ast.unparse(value.func)}."  # An object has the volatile attributes of its class.
        if attributes := [each.removeprefix(of_class) for each in volatile if each.startswith(of_class)]:
            return [f"{path}.{each}" for each in attributes]
    parts = {}
    if isinstance(value, ast.Dict) and all(isinstance(key, ast.Constant) for key in value.keys):
        parts = {getattr(key, "value", None): part for key, part in zip(value.keys, value.values, strict=True)}
    elif isinstance(value, ast.Call) and not value.args and called_name(value) in _HOLDERS:
        parts = {keyword.arg: keyword.value for keyword in value.keywords}
    if not parts or None in parts:
        return [path]
    return [each for key, part in parts.items() for each in _volatile_parts(f"{path}.{key}", part, volatile)]


def _uses_source(tree: ast.AST, volatile: set[str]) -> bool:
    holders = set(map(package_of, volatile))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _is_a_source(node):
            return True
        # A dataclass calls its field's factory for each object.
        if (
            isinstance(node, ast.keyword)
            and node.arg == "default_factory"
            and _is_a_source(ast.Call(node.value, [], []))
        ):
            return True
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in holders:
            return True
    return False


def _is_a_source(call: ast.Call) -> bool:
    if called_name(call) == "time" and (call.args or call.keywords):  # This is like ``datetime.time(9, 30)``.
        return False
    path = ast.unparse(call.func)
    return called_name(call) in _SOURCES or any(each.search(path) for each in (_RANDOM_NAME, _DESCRIPTOR, _DRAW))


def _caches(tree: ast.Module) -> set[str]:
    """A function fills a cache only where it finds nothing there, whereas a setter sets its value in any case."""
    named = {name for node in executed(tree.body) for name in _stored_in(node) if CACHE_NAME.search(name)}
    filled: set[str] = set()
    also_set: set[str] = set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        filled_here = _filled_in(function)
        filled |= filled_here
        items = [node for node in ast.walk(function) if isinstance(node, ast.Subscript)]
        also_set |= {name for item in items for name in _stored_in(item)} - filled_here
    in_classes = {path for node in tree.body if isinstance(node, ast.ClassDef) for path in _filled_on_the_class(node)}
    return named | in_classes | (filled - also_set)


def _filled_on_the_class(cls: ast.ClassDef) -> Iterator[str]:
    """Yield the attributes that a method fills as in ``if Env.table is None: Env.table = ...``."""
    methods = [node for node in cls.body if isinstance(node, ast.FunctionDef)]
    for method in methods:
        for node in ast.walk(method):
            if isinstance(node, ast.If) and not _stores_an_argument(node, method):
                asked = {each.attr for each in ast.walk(node.test) if isinstance(each, ast.Attribute)}
                attributes = [each for each in ast.walk(node) if isinstance(each, ast.Attribute)]
                stored = {each.attr for each in attributes if isinstance(each.ctx, ast.Store)}
                yield from (f"{cls.name}.{name}" for name in asked & stored)


def _filled_in(function: ast.FunctionDef) -> set[str]:
    """Return the variables that this function fills where it finds nothing."""
    names: set[str] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.If) and not _stores_an_argument(node, function):
            asked = {each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)}
            names.update(asked.intersection(_stored_in(node)))
        elif isinstance(node, ast.ExceptHandler) and node.type is not None and ast.unparse(node.type) == "KeyError":
            names.update(_stored_in(node))
        elif isinstance(node, ast.Attribute) and node.attr == "setdefault" and isinstance(node.value, ast.Name):
            names.add(node.value.id)
    return names


def _stores_an_argument(node: ast.If, function: ast.FunctionDef) -> bool:
    """A cache computes an item from its key, or a single value from nothing. A setting stores what it was given."""
    arguments = {each.arg for each in function.args.args} - {"self", "cls"}
    assignments = [each for each in ast.walk(node) if isinstance(each, ast.Assign)]
    has_keys = any(isinstance(target, ast.Subscript) for each in assignments for target in each.targets)
    used = [each.value for each in assignments] if has_keys else list(ast.walk(node))
    return any(isinstance(each, ast.Name) and each.id in arguments for each in used)


def _stored_in(tree: ast.AST) -> list[str]:
    """Return the names that are assigned to, or whose items are."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            holder = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(holder, ast.Name):
                names.append(holder.id)
    return names
