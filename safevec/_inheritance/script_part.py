"""Chooses the top-level statements that a script's settings need. Pure: source in, statements out.

Those are the imports, the statements that may change a library, and whatever these depend on. Where the source leaves
doubt, a statement is kept: it runs with the user's files protected.
"""

import ast
import marshal
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from safevec._inheritance.script_analysis import (
    FAMILIAR,
    LEARNERS_AND_TOOLS,
    Reader,
    executed,
    is_guard,
    lies_in,
    package_of,
)
from safevec._transport.messages import ScriptPart

# These act outside the process, where the trainer's own run has done so already.
_OUTPUT = (
    *(
        "shutil",
        "pathlib",
        "tempfile",
        "logging",
        "json",
        "pickle",
        "csv",
        "yaml.dump",
        "yaml.safe_dump",
        "joblib.dump",
    ),
    *("numpy.save", "numpy.savez", "numpy.savez_compressed", "numpy.savetxt", "matplotlib.pyplot.savefig"),
    *(f"os.{name}" for name in ("remove", "unlink", "rmdir", "removedirs", "rename", "replace", "truncate", "symlink")),
)
# So do these, and no guard could stop them. They are cut out even of a statement that is kept.
_UNGUARDED_OUTPUT = (
    "subprocess",
    "os.system",
    "torch.save",
    "torch.jit.save",
    "torch.onnx",
    "cv2.imwrite",
    "wandb",
    "mlflow",
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass
class _Statement:
    node: ast.stmt
    is_setting: bool  # for a definition: a call of it may be one
    binds: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    uses: set[str] = field(default_factory=set)

    @property
    def key(self) -> tuple[int, int]:
        return self.node.lineno, self.node.col_offset


def choose_part(source: str, path: str, package: str | None, running_line: int | None) -> ScriptPart:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the trainer has given them
        tree = ast.parse(source)
        reached = [node for node in tree.body if running_line is None or node.lineno <= running_line]
        nodes = [part for node in reached for part in _outside_main_block(node)]
        reader = Reader(tree)
        statements, wanted = _read(nodes, reader)
        futures = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        compiled = {each.key: _compile([*futures, each.node], path) for each in statements}
    defined = {each.node.name: each for each in statements if isinstance(each.node, _DEFINITIONS)}
    definitions = {name: _with_dependencies([each], statements) for name, each in defined.items()}
    return ScriptPart(path, package, compiled, _with_dependencies(wanted, statements), definitions)


def _outside_main_block(node: ast.stmt) -> list[ast.stmt]:
    return node.orelse if isinstance(node, ast.If) and is_guard(node.test) else [node]


def _compile(nodes: list[Any], path: str) -> bytes:
    return marshal.dumps(compile(ast.fix_missing_locations(ast.Module(nodes, [])), path, "exec", dont_inherit=True))


def _read(nodes: list[ast.stmt], reader: Reader) -> tuple[list[_Statement], list[_Statement]]:
    """All statements, and those that are wanted for their own sake."""
    statements, wanted, imported = [], [], set[str]()
    for node in nodes:
        is_setting = _has_setting([node], reader)
        statement = _Statement(_CutOutput(reader).visit(node), is_setting)
        _note_names(statement, reader)
        statements.append(statement)
        imports = [each for each in executed([node]) if isinstance(each, ast.Import | ast.ImportFrom)]
        imported.update(name for each in imports for name in _bound_by(each))
        if is_setting or any(map(_may_have_effect, imports)) or _extends_a_library(node, reader):
            wanted.append(statement)
    definitions = [each for each in statements if isinstance(each.node, _DEFINITIONS)]
    for each in definitions:  # now that all imports are known
        functions = [
            inner for inner in ast.walk(each.node) if isinstance(inner, ast.FunctionDef | ast.AsyncFunctionDef)
        ]
        each.is_setting = _has_setting([part for function in functions for part in function.body], reader)
    for each in [each for each in statements if each not in definitions]:
        called = _reach(each.uses, definitions)
        each.changes = each.changes.union(*(definition.changes for definition in called)) - imported
        if any(definition.is_setting for definition in called):
            wanted.append(each)
    for each in definitions:
        each.changes = set()
    return statements, wanted


def _has_setting(nodes: list[ast.stmt], reader: Reader) -> bool:
    before = len(reader.findings.effects)
    reader.read(nodes, guarded=False)
    effects = reader.findings.effects[before:]
    # Such as `decimal.getcontext().prec = 9`.
    stores = [
        each.value for each in executed(nodes) if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
    ]
    return any(not lies_in(each.path, _OUTPUT + _UNGUARDED_OUTPUT) for each in effects) or any(
        isinstance(each, ast.Call) and reader.path(each.func) for each in stores
    )


def _may_have_effect(node: ast.Import | ast.ImportFrom) -> bool:
    modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    return any(package_of(module) not in LEARNERS_AND_TOOLS for module in modules)


def _extends_a_library(node: ast.stmt, reader: Reader) -> bool:
    """Its base class may register it."""
    bases = [*node.bases, *(keyword.value for keyword in node.keywords)] if isinstance(node, ast.ClassDef) else []
    return any((path := reader.path(base)) and package_of(path) not in FAMILIAR for base in bases)


def _note_names(statement: _Statement, reader: Reader) -> None:
    for node in executed([statement.node]):
        statement.binds.update(_bound_by(node))
    for node in ast.walk(statement.node):
        if isinstance(node, ast.Name):
            statement.uses.add(node.id)
        elif isinstance(node, ast.Global):
            statement.changes.update(node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            statement.changes.update(_names(node.value))
        elif isinstance(node, ast.Expr | ast.withitem):  # a call whose result is not the point
            statement.changes.update(_names(node))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not reader.path(node.func):
            statement.changes.update(_names(node.func))
    for node in [node for node in executed([statement.node]) if isinstance(node, ast.comprehension)]:
        statement.binds -= _names(node.target)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or package_of(alias.name) for alias in node.names]
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    return [node.name] if isinstance(node, (*_DEFINITIONS, ast.MatchAs)) and node.name else []


def _reach(names: set[str], statements: list[_Statement]) -> list[_Statement]:
    """Those that bind or change one of ``names``, and so on through the names that those use or bind."""
    found: list[_Statement] = []
    names, left = {*names, "*"}, list(statements)
    while more := [
        each
        for each in left
        if names & (each.binds if isinstance(each.node, _DEFINITIONS) else each.binds | each.changes)
    ]:
        found += more
        left = [each for each in left if not any(each is other for other in more)]
        names = names.union(*(each.uses for each in more))
    return found


def _with_dependencies(wanted: Iterable[_Statement], statements: list[_Statement]) -> list[tuple[int, int]]:
    wanted = list(wanted)
    names = set[str]().union(*(each.uses for each in wanted))
    return sorted({each.key for each in [*wanted, *_reach(names, statements)]})


class _CutOutput(ast.NodeTransformer):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            function = node.value.func
            prints = isinstance(function, ast.Name) and function.id == "print"
            if prints or lies_in(self._reader.path(function) or "", _UNGUARDED_OUTPUT):
                return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, (*_DEFINITIONS, ast.expr)) else self.generic_visit(node)
