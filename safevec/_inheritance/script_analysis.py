"""Reads the user's script to find what a worker would miss by not running it. Pure: source in, findings out."""

import ast
import builtins
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

# Never imported in a worker only because the script does.
_LEARNERS = frozenset({"torch", "stable_baselines3", "sb3_contrib", "safevec"})
# Libraries whose calls are known not to change an environment when their result is kept.
_FAMILIAR = frozenset({"numpy", "gymnasium", "gym", *_LEARNERS, *sys.stdlib_module_names})
# These reach the worker by another way, or mean nothing to it.
_CARRIED = (
    "os.environ",
    "os.chdir",
    "os.makedirs",
    "os.mkdir",
    "sys.path",
    "sys.argv",
    "sys.stdout",
    "sys.stderr",
    "time.sleep",
    "gymnasium.register",
    "gymnasium.register_envs",
    "gymnasium.registry",
    "gymnasium.envs.register",
    "gymnasium.envs.registration.register",
    "safevec",
)
_SETTERS = ("set", "configure", "use_", "enable_", "disable_")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@dataclass(frozen=True)
class Effect:
    line: int
    text: str
    certain: bool  # an assignment or a setter, as against a call that only may change something
    guarded: bool


@dataclass
class Findings:
    guards: list[range] = field(default_factory=list)  # the lines under `if __name__ == "__main__":`
    effects: list[Effect] = field(default_factory=list)
    effect_imports: list[str] = field(default_factory=list)


def analyse(source: str) -> Findings:
    tree = ast.parse(source)
    reader = _Reader(tree)
    for statement in tree.body:
        if isinstance(statement, ast.If) and _is_guard(statement.test):
            reader.findings.guards.append(range(statement.lineno, (statement.body[-1].end_lineno or 0) + 1))
            reader.read(statement.body, guarded=True)
            reader.read(statement.orelse, guarded=False)
        else:
            reader.read([statement], guarded=False)
    return reader.findings


class _Reader:
    def __init__(self, tree: ast.Module) -> None:
        self.findings = Findings()
        self._origins: dict[str, str] = {}  # a name in the script -> the dotted path that it stands for
        self._functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        self._own = {*dir(builtins), *filter(None, map(_name_bound_by, ast.walk(tree)))}
        registered = {
            id(argument)
            for node in ast.walk(tree)
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("register_envs")
            for argument in node.args
        }
        self._used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and id(node) not in registered}

    def read(self, statements: list[ast.stmt], guarded: bool) -> None:
        bare_calls = set()
        for node in _executed(statements):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node)
            elif isinstance(node, ast.Expr):
                bare_calls.add(node.value)
            elif isinstance(node, ast.Assign) and (origin := self._path(node.value)):
                self._origins.update({name.id: origin for name in node.targets if isinstance(name, ast.Name)})
            elif isinstance(node, ast.AnnAssign) and node.value and (origin := self._path(node.value)):
                self._origins[ast.unparse(node.target)] = origin
            elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                self._note(node, self._path(node), certain=True, guarded=guarded)
            elif isinstance(node, ast.Call):
                self._read_call(node, node in bare_calls, guarded)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                for decorator in node.decorator_list:
                    if (path := self._path(decorator)) and _package(path) not in _FAMILIAR:
                        self._note(decorator, path, certain=False, guarded=guarded)

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                name = alias.asname or _package(alias.name)
                self._origins[name] = alias.name if alias.asname else name
                # `import pkg.plugins` beside a use of `pkg` is for its effect too.
                modules = [alias.name] if name not in self._used or name != (alias.asname or alias.name) else []
            else:
                name, module = alias.asname or alias.name, "." * node.level + (node.module or "")
                self._origins[name] = f"{module}{'.' if node.module else ''}{alias.name}"
                modules = [] if name in self._used else [module, self._origins[name]]
            light = _LEARNERS | sys.stdlib_module_names
            self.findings.effect_imports += [module for module in modules if _package(module) not in light]

    def _read_call(self, call: ast.Call, bare: bool, guarded: bool) -> None:
        name = call.func.id if isinstance(call.func, ast.Name) else ""
        if name in ("setattr", "delattr") and call.args:
            self._note(call, self._path(call.args[0]), certain=True, guarded=guarded)
        elif name in self._functions:
            function, outside = self._functions.pop(name), dict(self._origins)
            passed = [*zip((each.arg for each in function.args.args), call.args, strict=False)]
            passed += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
            self._origins.update({key: path for key, value in passed if (path := self._path(value))})
            self.read(function.body, guarded)
            self._origins = outside
        elif path := self._path(call.func):
            foreign = _package(path) not in _FAMILIAR
            if bare or foreign:
                setter = bare and foreign and path.rpartition(".")[2].startswith(_SETTERS)
                self._note(call, path, certain=setter, guarded=guarded)

    def _note(self, node: ast.expr, path: str | None, certain: bool, guarded: bool) -> None:
        if path is not None and not any(f"{path}.".startswith(f"{carried}.") for carried in _CARRIED):
            certain = certain and _package(path) not in _LEARNERS
            self.findings.effects.append(Effect(node.lineno, ast.unparse(node), certain, guarded))

    def _path(self, node: ast.expr) -> str | None:
        """The dotted path of something that was imported, or that lies inside such a thing."""
        if isinstance(node, ast.Name):
            if node.id in self._origins or node.id in self._own or "*" not in self._origins:
                return self._origins.get(node.id)
            return self._origins["*"].replace("*", node.id)
        if isinstance(node, ast.Subscript):
            return self._path(node.value)
        if isinstance(node, ast.Attribute) and (parent := self._path(node.value)):
            return f"{parent}.{node.attr}"
        return None


def _executed(nodes: list[ast.stmt] | list[ast.AST]) -> Iterator[ast.AST]:
    """In order, the nodes that run now. A function's body runs later."""
    for node in nodes:
        yield node
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _executed(list[ast.AST](node.decorator_list))
        elif not isinstance(node, _DEFINITIONS):
            yield from _executed(list(ast.iter_child_nodes(node)))


def _name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    return node.arg if isinstance(node, ast.arg) else getattr(node, "name", None)


def _is_guard(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_is_guard, test.values))
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _package(path: str) -> str:
    return path.partition(".")[0]
