"""Reads the user's script to find the settings that a worker will not see. It is pure: a tree in, findings out.

Whether the script's top level runs again is not decided here, but in ``harmless.py``. This finds what is set in a main
block, a notebook or a script with no guard, none of which runs again, so that the user can be warned. That takes
certainty. It also finds what a helper module may set, and there a doubt is enough, since it costs only an import.
"""

import ast
import builtins
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from safevec._inheritance.source.syntax import (
    called_name,
    executed,
    imported_paths,
    is_guard,
    lies_in,
    module_named_by,
    package_of,
)

# A worker never imports these only because the script does.
_LEARNERS = frozenset({"torch", "stable_baselines3", "sb3_contrib", "safevec"})
# The settings of these concern only the learner.
LEARNERS_AND_TOOLS = _LEARNERS | {"rl_zoo3", "sbx", "optuna", "wandb", "mlflow", "tensorboard", "tensorboardX"}
# A call into these libraries is known not to change an environment if its result is kept.
FAMILIAR = frozenset({"numpy", "gymnasium", "gym", *_LEARNERS, *sys.stdlib_module_names})
# These reach the worker by another way, or mean nothing to it.
_CARRIED = (
    "os.environ",
    "os.chdir",
    "os.makedirs",
    "os.mkdir",
    "sys.path",
    "sys.argv",
    "sys.stdout.flush",
    "sys.stdout.write",
    "sys.stderr.flush",
    "sys.stderr.write",
    "time.sleep",
    "gymnasium.register",
    "gymnasium.register_envs",
    "gymnasium.registry",
    "gymnasium.envs.registry",
    "gymnasium.envs.register",
    "gymnasium.envs.registration.register",
    "gymnasium.envs.registration.registry",
    "safevec",
)
# These reach the worker as settings.
_CARRIED_SETTINGS = ("numpy.seterr", "logging", "absl", "gin")
# These lie among them, but change logging's code, which is not carried.
_LOGGINGS_CODE = (
    *("logging.Logger", "logging.LoggerAdapter", "logging.LogRecord", "logging.Formatter"),
    *("logging.setLoggerClass", "logging.setLogRecordFactory"),
)
# Replacing these in a main block is for the trainer's own output, and is not worth a warning.
_STREAMS = ("sys.stdout", "sys.stderr", "sys.excepthook", "sys.displayhook")
# These lie in a learner's package, but wrap an environment.
_WRAPPERS = (
    "stable_baselines3.common.atari_wrappers",
    "stable_baselines3.common.monitor",
    "sb3_contrib.common.wrappers",
)
# These act on the world outside the process, or on the learner alone. The trainer's doing so is enough.
NO_SETTINGS = (
    *("os", "shutil", "subprocess", "atexit", "signal", "urllib", "json", "pickle", "dotenv", "torch.save"),
    *("torch.backends", "torch.nn.init", "numpy.save", "numpy.savez"),
    *(LEARNERS_AND_TOOLS - {"torch"}),
)
# A script sets these for its own plots and tables. They matter only if the environments use that library too.
FOR_DISPLAY = ("matplotlib", "seaborn", "pandas.set_option", "pandas.options")
_SETTERS = ("set", "configure", "use_", "enable_", "disable_")
_POSSIBLE_SETTERS = (*_SETTERS, "seed", "manual_seed", "register", "init", "start", "import_module")
# The result of a call into these is new data, unless the function's name says that it fetches something.
DATA_LIBRARIES = FAMILIAR | {
    "pandas",
    "polars",
    "scipy",
    "sklearn",
    "yaml",
    "tomli",
    "omegaconf",
    "pydantic",
    "tyro",
    "jax",
}
_FETCHERS = ("get", "import_module", "spec", "patch")
_HANDING_ON = ("getattr", "vars", "type", "zip", "enumerate", "list", "tuple", "sorted", "reversed", "next")
# In a path, this part stands for a step that is not known for certain, such as the result of a call.
UNKNOWN = "?"


@dataclass(frozen=True)
class Effect:
    """A place where the script changes something that it has imported."""

    line: int
    text: str
    certain: bool  # It is an assignment or a setter, and not a call that only may change something.
    guarded: bool  # It lies in the main block.
    path: str  # This is the dotted name of what it changes.
    is_call: bool = False  # Otherwise it is an assignment or a decorator.
    is_for_its_effect: bool = False  # It is an assignment, or a call whose result is not kept.
    passes_an_import: bool = False  # It is a call, and is given something imported.
    statement_line: int = field(default=0, compare=False)  # The top-level statement that leads to it begins here.

    @property
    def is_likely(self) -> bool:
        """Whether it is one of the usual ways to configure a library, which matter only to those who import that."""
        is_configuring = self.path.endswith((".config.update", ".rcParams.update", ".style.use"))
        return is_configuring or self.path.startswith("torch.set_default_")

    @property
    def is_setting(self) -> bool:
        """Whether it may change what an environment does, as seeding or ``warnings.filterwarnings`` may."""
        is_setter = _may_be_a_setter(self.path)
        has_an_effect = self.is_for_its_effect and not lies_in(self.path, NO_SETTINGS)
        return self.certain or ((is_setter or has_an_effect) and not _is_carried_setting(self.path))


@dataclass
class Findings:
    """All that was read from a script."""

    guards: list[range] = field(default_factory=list)  # These are the lines under `if __name__ == "__main__":`.
    imports: list[str] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    effect_imports: list[str] = field(default_factory=list)  # The script uses no name of these.


def analyse(tree: ast.Module, package: str | None = None) -> Findings:
    """Read a script or a module. ``package`` is the one that its relative imports start from."""
    reader = _Reader(tree, package)
    for statement in tree.body:
        reader.statement_line = statement.lineno
        if isinstance(statement, ast.If) and is_guard(statement.test):
            reader.findings.guards.append(range(statement.lineno, (statement.body[-1].end_lineno or 0) + 1))
            reader.read(statement.body, guarded=True)
            reader.read(statement.orelse, guarded=False)
        else:
            reader.read([statement], guarded=False)
    return reader.findings


class _Reader:
    """Follows imported names through aliases and into the script's own functions."""

    def __init__(self, tree: ast.Module, package: str | None) -> None:
        self._package = package
        self.findings = Findings()
        self.statement_line = 0
        self._origins: dict[str, str] = {}  # This has the dotted path that each name stands for.
        self._functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        self._classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
        self._held: dict[str, set[str]] = {}  # This has the functions that each variable may hold, as a dict does.
        self._may_not_run = False  # The function that is being read is one of several that may be meant.
        self._followed: set[tuple[str, str, bool]] = set()
        nodes = list(ast.walk(tree))
        self._own = {*dir(builtins), *filter(None, map(_name_bound_by, nodes))}
        registered = {
            id(argument)
            for node in nodes
            if isinstance(node, ast.Call) and called_name(node) == "register_envs"
            for argument in node.args
        }
        self._used = {node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in registered}

    def read(self, statements: list[ast.stmt], guarded: bool) -> None:
        """Add what these statements do to the findings."""
        bare_calls = set()
        for node in executed(statements):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node)
            elif isinstance(node, ast.Expr):
                bare_calls.add(node.value)
            elif isinstance(node, ast.Assign):
                self._bind(node.targets, self.path(node.value))
                self._note_holders(node.targets, node.value)
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
                self._bind([node.target], self.path(node.value))
                self._note_holders([node.target], node.value)
            elif isinstance(node, ast.For):
                self._bind([node.target], _inside(self.path(node.iter)))
                self._note_holders([node.target], node.iter)
            elif isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp):
                for loop in node.generators:
                    self._bind([loop.target], _inside(self.path(loop.iter)))
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):  # It may extend a list.
                self._note(node.target, _inside(self.path(node.target)), certain=False, guarded=guarded, bare=True)
            elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                self._note(node, self.path(node), certain=True, guarded=guarded, bare=True)
            elif isinstance(node, ast.Call):
                self._read_call(node, node in bare_calls, guarded)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                self._read_definition(node, guarded)

    def _bind(self, targets: list[ast.expr], origin: str | None) -> None:
        """Note that these targets may now stand for something imported."""
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                self._bind(target.elts, _inside(origin))
            elif isinstance(target, ast.Name) and origin is not None:
                self._origins[target.id] = origin

    def _read_definition(self, node: ast.FunctionDef | ast.ClassDef, guarded: bool) -> None:
        for decorator in node.decorator_list:
            function = decorator.func if isinstance(decorator, ast.Call) else decorator
            path = self.path(function)
            if isinstance(decorator, ast.Call) and package_of(path or "") not in FAMILIAR:
                # It may be like `@add_method(CartPoleEnv)`.
                self._note(decorator, _inside(self._first_path(decorator.args)), False, guarded, bare=True)
            if isinstance(function, ast.Name) and function.id in self._functions:
                self._read_call(ast.Call(function, [], []), bare=False, guarded=guarded)
            elif path and (package_of(path) not in FAMILIAR or path.endswith(".register")):
                self._note(function, path, certain=False, guarded=guarded)
        if isinstance(node, ast.ClassDef):  # Its body runs now, but its names are its own.
            outside = dict(self._origins)
            self.read(node.body, guarded)
            self._origins = outside

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        paths = imported_paths(node, self._package)
        self._origins.update(paths)
        if isinstance(node, ast.Import):
            imports = [alias.name for alias in node.names]
            for_effect = [alias.name for alias in node.names if self._is_for_its_effect(alias)]
        else:
            module = module_named_by(node, self._package)
            imports = [module, *paths.values()]  # Each name may be a module itself.
            unused = [path for name, path in paths.items() if name not in self._used]
            for_effect = imports if len(unused) == len(paths) else unused
        self.findings.imports += imports
        light = _LEARNERS | sys.stdlib_module_names
        self.findings.effect_imports += [module for module in for_effect if package_of(module) not in light]

    def _is_for_its_effect(self, alias: ast.alias) -> bool:
        """``import pkg.plugins`` counts even beside a use of ``pkg``, since no name is the full one."""
        return (alias.asname or alias.name) not in self._used

    def _read_call(self, call: ast.Call, bare: bool, guarded: bool) -> None:
        name = call.func.id if isinstance(call.func, ast.Name) else ""
        if name not in self._functions:  # It may be like `PRESETS["easy"]()`.
            held = sorted(self._functions_in(call.func))
            functions = [self._functions.pop(each) for each in held]  # One that calls itself is read only once.
            self._read_candidates(functions, guarded)
            self._functions.update(zip(held, functions, strict=True))
        if name in ("setattr", "delattr") and call.args:
            self._note(call, self.path(call.args[0]), certain=True, guarded=guarded, bare=True)
        elif name in self._functions and (name, ast.dump(call), guarded) not in self._followed:
            self._followed.add((name, ast.dump(call), guarded))
            function = self._functions.pop(name)
            outside = dict(self._origins)
            passed = [*zip((each.arg for each in function.args.args), call.args, strict=False)]
            passed += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
            self._origins.update({key: path for key, value in passed if (path := self.path(value))})
            self.read(function.body, guarded)
            self._origins = outside
            self._functions[name] = function
        elif (owner := package_of(ast.unparse(call.func))) in self._classes:
            self._read_candidates(self._classes.pop(owner).body, guarded)
        elif path := self.path(call.func):
            if path == "importlib.import_module" and call.args and isinstance(call.args[0], ast.Constant):
                self.findings.imports.append(str(call.args[0].value))
            foreign = package_of(path) not in FAMILIAR
            is_named_setter = path.rpartition(".")[2].startswith(_SETTERS)
            if bare or foreign or _may_be_a_setter(path):
                self._note(call, path, certain=bare and foreign and is_named_setter, guarded=guarded, bare=bare)

    def _read_candidates(self, statements: Iterable[ast.stmt], guarded: bool) -> None:
        """Read all functions among these, such as a class's methods, since it is not known which of them run."""
        was_in_doubt = self._may_not_run
        self._may_not_run = True
        for function in statements:
            if isinstance(function, ast.FunctionDef):
                outside = dict(self._origins)
                self.read(function.body, guarded)
                self._origins = outside
        self._may_not_run = was_in_doubt

    def _functions_in(self, value: ast.expr) -> set[str]:
        """Return the file's own functions that this value may be or hold. One that is called here is not held."""
        called = {node.func for node in ast.walk(value) if isinstance(node, ast.Call)}
        names = {node.id for node in ast.walk(value) if isinstance(node, ast.Name) and node not in called}
        held = names.union(*(self._held.get(name, ()) for name in names))
        return held & self._functions.keys()

    def _note_holders(self, targets: list[ast.expr], value: ast.expr) -> None:
        functions = self._functions_in(value)
        for name in (node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)):
            self._held.setdefault(name, set()).update(functions)

    def _note(self, node: ast.expr, path: str | None, certain: bool, guarded: bool, bare: bool = False) -> None:
        if path is None or lies_in(path, _CARRIED):
            return
        is_known = UNKNOWN not in path and not self._may_not_run
        arguments = [*node.args, *(each.value for each in node.keywords)] if isinstance(node, ast.Call) else []
        effect = Effect(
            line=node.lineno,
            # A call's arguments may be secrets.
            text=f"{ast.unparse(node.func)}(...)" if isinstance(node, ast.Call) else ast.unparse(node),
            certain=certain and is_known and concerns_workers(path),
            guarded=guarded,
            path=path,
            is_call=isinstance(node, ast.Call),
            is_for_its_effect=bare,
            passes_an_import=self._first_path(arguments) is not None,
            statement_line=self.statement_line,
        )
        self.findings.effects.append(effect)

    def path(self, node: ast.expr) -> str | None:
        """Return the dotted path of something that was imported, or that lies inside such a thing."""
        if isinstance(node, ast.Name):
            if node.id in self._origins or node.id in self._own or "*" not in self._origins:
                return self._origins.get(node.id)
            is_pythons = node.id in sys.stdlib_module_names  # A star also brings the modules that were imported there.
            return node.id if is_pythons else self._origins["*"].replace("*", node.id)
        if isinstance(node, ast.Subscript):
            return self.path(node.value)
        if isinstance(node, ast.Attribute) and (parent := self.path(node.value)):
            return f"{parent}.{node.attr}"
        if isinstance(node, ast.Call):
            return _inside(self._source_of_result(node))
        if isinstance(node, ast.Tuple | ast.List | ast.Set | ast.Dict | ast.Starred | ast.IfExp | ast.BoolOp):
            return _inside(self._first_path(ast.iter_child_nodes(node)))
        return None

    def _source_of_result(self, call: ast.Call) -> str | None:
        """Return the path of something imported that this call's result may belong to."""
        function = self.path(call.func)
        if function is None:  # A built-in such as ``vars`` or ``zip`` hands on a part of its argument.
            return self._first_path(call.args) if ast.unparse(call.func) in _HANDING_ON else None
        is_fetched = any(part.startswith(_FETCHERS) for part in function.split("."))
        return None if package_of(function) in DATA_LIBRARIES and not is_fetched else function

    def _first_path(self, nodes: Iterable[ast.AST]) -> str | None:
        paths = (self.path(node) for node in nodes if isinstance(node, ast.expr))
        return next(filter(None, paths), None)


def _inside(path: str | None) -> str | None:
    """Return the path of some unknown part of this."""
    return path and f"{path}.{UNKNOWN}"


def _may_be_a_setter(path: str) -> bool:
    """Return whether a call may change its library even if its result is kept. A draw moves a global generator on."""
    module, _, name = path.rpartition(".")
    is_a_draw = module in ("random", "numpy.random") and name.islower() and name != "default_rng"
    return is_a_draw or name.startswith(_POSSIBLE_SETTERS)


def concerns_workers(path: str) -> bool:
    """Return False for a change that is only the learner's business, or that reaches the workers in another way."""
    is_learners = package_of(path) in LEARNERS_AND_TOOLS and not lies_in(path, _WRAPPERS)
    return not (is_learners or _is_carried_setting(path) or lies_in(path, _STREAMS))


def _is_carried_setting(path: str) -> bool:
    name = path.rpartition(".")[2]
    # A filter and a new constant, such as ``logging.TRACE``, are not carried.
    adds_to_logging = package_of(path) == "logging" and (name == "addFilter" or name.isupper())
    uses_a_logger = UNKNOWN in path and name in ("debug", "info", "warning", "error", "setLevel")
    is_carried = lies_in(path, _CARRIED_SETTINGS) or uses_a_logger
    return is_carried and not lies_in(path, _LOGGINGS_CODE) and not adds_to_logging


def _name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    return node.arg if isinstance(node, ast.arg) else getattr(node, "name", None)
