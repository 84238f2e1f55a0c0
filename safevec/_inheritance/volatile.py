"""Finds the names in a module whose values differ from process to process though nobody has set them.

Those are what the module takes from a clock, from entropy or from its process, and its caches. Nobody can see
afterwards what a value was at the trainer's import, so this has to be read from the source.
"""

import ast
import linecache
import re
import sys
import warnings
from contextlib import suppress

from safevec._inheritance.script_analysis import executed
from safevec._inheritance.users_modules import is_own_module, loaded

_SOURCES = re.compile(
    r"(^|\.)(time|time_ns|monotonic|perf_counter|process_time|strftime|localtime|gmtime|ctime|now|utcnow|today|getpid|"
    r"getppid|urandom|uuid[14]|token_\w+|mkdtemp|mkstemp|mktemp|\w*Temporary\w+|current_process|get_ident|gethostname|"
    r"getsockname|id|env_context|cpu_count)$|(^|\.)random\.(?!default_rng$)"
)
_CACHE_NAME = re.compile(r"cache|memo(?!ry)", re.IGNORECASE)


def volatile_names(module: str, follows_imports: bool = True) -> set[str]:
    """Return such names at a module's top level. A class's attribute is given as ``Class.name``."""
    source = "".join(linecache.getlines(getattr(sys.modules.get(module), "__file__", None) or ""))
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(source)
        imported = _imported(tree, module) if follows_imports else set()
        return _from_sources(tree, imported) | _caches(tree)
    return set()


def _imported(tree: ast.Module, module: str) -> set[str]:
    """Return the volatile names that this module takes from another of the user's."""
    names = set()
    package = getattr(sys.modules.get(module), "__package__", None)
    for node in tree.body:
        if isinstance(node, ast.ImportFrom):
            homes = filter(is_own_module, loaded(["." * node.level + (node.module or "")], package))
            theirs = {name for home in homes for name in volatile_names(home, follows_imports=False)}
            names |= {alias.asname or alias.name for alias in node.names if alias.name in theirs}
            if node.names[0].name == "*":
                names |= theirs
    return names


def _from_sources(tree: ast.Module, imported: set[str]) -> set[str]:
    names = set(imported)
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef) and _uses_source(statement, names):
            names.add(statement.name)
        elif isinstance(statement, ast.ClassDef):
            attributes: set[str] = set()
            for part in statement.body:  # An attribute may be made from an earlier one.
                attributes.update(_assigned_from_sources([part], names | attributes))
            names.update(f"{statement.name}.{name}" for name in attributes)
        else:
            names.update(_assigned_from_sources([statement], names))
    return names


def _assigned_from_sources(statements: list[ast.stmt], volatile: set[str]) -> list[str]:
    assignments = [node for node in executed(statements) if isinstance(node, ast.Assign | ast.AnnAssign) and node.value]
    return [name for node in assignments if _uses_source(node, volatile) for name in _stored_in(node)]


def _uses_source(tree: ast.AST, volatile: set[str]) -> bool:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _SOURCES.search(ast.unparse(node.func)):
            return True
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in volatile:
            return True
    return False


def _caches(tree: ast.Module) -> set[str]:
    """A function fills a cache only where it finds nothing there, whereas a setter sets its value in any case."""
    names = {name for node in executed(tree.body) for name in _stored_in(node) if _CACHE_NAME.search(name)}
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for node in ast.walk(function):
            if isinstance(node, ast.If):
                asked = {each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)}
                names.update(asked.intersection(_stored_in(node)))
            elif isinstance(node, ast.ExceptHandler) and node.type is not None and ast.unparse(node.type) == "KeyError":
                names.update(_stored_in(node))
            elif isinstance(node, ast.Attribute) and node.attr == "setdefault" and isinstance(node.value, ast.Name):
                names.add(node.value.id)
    return names


def _stored_in(tree: ast.AST) -> list[str]:
    """Return the names that are assigned to, or whose items are."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            holder = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(holder, ast.Name):
                names.append(holder.id)
    return names
