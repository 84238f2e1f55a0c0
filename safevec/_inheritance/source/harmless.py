"""Recognises a script whose top level makes no setting, so that workers need not run it, nor import torch for it.

It errs only towards running the script: a statement is harmless only if each of its parts is on a list here.
"""

import ast
from collections.abc import Iterable

from safevec._inheritance.source.script_analysis import FAMILIAR
from safevec._inheritance.source.syntax import imported_paths, is_guard, lies_in, package_of

_BUILTINS = frozenset(
    """
    abs all any bool bytes callable dict enumerate filter float format frozenset hasattr int isinstance issubclass len
    list max min object print range repr reversed round set slice sorted str sum tuple zip property staticmethod
    classmethod
    """.split()  # noqa: SIM905
)
# These only compute a value, or have an effect that reaches a worker in another way.
_FUNCTIONS = (
    *("math", "typing", "typing_extensions", "dataclasses", "enum", "collections", "functools", "itertools", "pathlib"),
    *("argparse", "datetime", "re", "json.loads", "json.dumps", "time.time", "time.strftime", "time.monotonic"),
    *(
        "os.path",
        "os.environ",
        "os.getenv",
        "os.getcwd",
        "os.cpu_count",
        "os.makedirs",
        "os.mkdir",
        "os.chdir",
        "sys.path",
        "dotenv",
    ),
    *("logging.getLogger", "logging.basicConfig", "gymnasium.spaces", "gymnasium.register", "gymnasium.register_envs"),
    *("gymnasium.envs.register", "gymnasium.envs.registration.register", "torch.device", "torch.cuda.is_available"),
    *("torch.cuda.device_count", "torch.backends.mps.is_available", "torch.backends.mps.is_built"),
    *(f"torch.nn.{name}" for name in ("ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Tanh", "Sigmoid", "Identity")),
    *(f"torch.nn.{name}Loss" for name in ("MSE", "L1", "SmoothL1", "Huber", "CrossEntropy")),
    *(f"numpy.{name}" for name in ("array", "asarray", "zeros", "ones", "full", "eye", "arange", "linspace", "dtype")),
    *(f"numpy.{name}" for name in ("float32", "float64", "int64", "sqrt", "log", "exp", "deg2rad", "finfo", "iinfo")),
)
_CARRIED = ("os.environ", "sys.path")  # Assigning to these is harmless too.
# A logger's other methods, such as ``addFilter``, change what a worker would do.
_SETTING_METHODS = frozenset({"addFilter", "addHandler", "removeHandler", "__setattr__", "__setitem__"})


def makes_no_setting(statements: Iterable[ast.stmt]) -> bool:
    """Return whether these top-level statements are only imports, definitions, constants and harmless calls."""
    return _Reader().all_harmless(statements)


class _Reader:
    """Reads statements in order. A *plain* name is one whose value holds nothing of a library's."""

    def __init__(self) -> None:
        self._imported: dict[str, str] = {}  # This has the dotted path that each imported name stands for.
        self._plain = {"__file__", "__name__", "__doc__", *_BUILTINS}
        self._callable = set(_BUILTINS)  # Calling these is harmless, as long as they are plain.

    def all_harmless(self, statements: Iterable[ast.AST]) -> bool:
        """Return whether every one of these is harmless."""
        return all(map(self._is_harmless, statements))

    def _is_harmless(self, node: ast.AST) -> bool:
        match node:
            case ast.Import() | ast.ImportFrom():
                self._note_import(node)
                return True
            case ast.If() if is_guard(node.test):
                return self.all_harmless(node.orelse)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._define(node)
                inside = node.body if isinstance(node, ast.ClassDef) else [node.args]
                return all(map(self._is_familiar, node.decorator_list)) and self._is_harmless_scope(inside)
            case ast.Lambda():
                return self._is_harmless(node.args)
            case ast.Assign():
                return self._is_harmless(node.value) and all(self._assigns(each, node.value) for each in node.targets)
            case ast.AnnAssign() | ast.NamedExpr():
                return node.value is None or (self._is_harmless(node.value) and self._assigns(node.target, node.value))
            case ast.AugAssign():  # This may change a library's list in place.
                return (
                    self._is_harmless(node.value) and self._may_be_changed(node.target) and self._is_plain(node.value)
                )
            case ast.For() | ast.comprehension():
                return self._assigns(node.target, node.iter) and self.all_harmless(ast.iter_child_nodes(node))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._is_harmless_scope([*node.generators, *ast.iter_child_nodes(node)])
            case ast.Call():
                return self._is_harmless_function(node) and self.all_harmless(ast.iter_child_nodes(node))
            case ast.Delete():
                return all(isinstance(each, ast.Name) or self._may_be_changed(each) for each in node.targets)
            case ast.With():
                return False
        return self.all_harmless(ast.iter_child_nodes(node))

    def _is_harmless_scope(self, nodes: Iterable[ast.AST]) -> bool:
        """Read a body whose names are its own, and so hide none of the module's afterwards."""
        outside = dict(self._imported), set(self._plain)
        is_harmless = self.all_harmless(nodes)
        self._imported, self._plain = outside
        return is_harmless

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        """A class that has only fields, as a dataclass of settings does, runs no code of the user's when called."""
        values = [part.value for part in node.body if isinstance(part, ast.AnnAssign) and part.value is not None]
        has_only_fields = all(isinstance(part, ast.AnnAssign | ast.Expr) for part in node.body)
        is_plain = isinstance(node, ast.ClassDef) and not (node.bases or node.keywords) and has_only_fields
        self._bind(node.name, is_plain and all(map(self._is_plain, values)))
        self._callable.add(node.name)

    def _note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for name, path in imported_paths(node).items():
            self._bind(name, is_plain=False)
            self._imported[name] = path

    def _bind(self, name: str, is_plain: bool) -> None:
        self._imported.pop(name, None)
        if is_plain:
            self._plain.add(name)
        else:
            self._plain.discard(name)

    def _assigns(self, target: ast.expr, value: ast.expr) -> bool:
        """Note the names that are bound, and return whether the assignment changes nothing of a library's."""
        if isinstance(target, ast.Name):
            self._bind(target.id, self._is_plain(value))
            return True
        if isinstance(target, ast.Tuple | ast.List):
            return all(self._assigns(each, value) for each in target.elts)
        return self._is_harmless(target) and self._may_be_changed(target) and self._is_plain(value)

    def _may_be_changed(self, target: ast.expr) -> bool:
        """Only a variable or an item of one may be. An attribute may be that of a module or a class, by any alias."""
        if path := self._path(target):
            return lies_in(path, _CARRIED)
        holder = target
        while isinstance(holder, ast.Subscript):
            holder = holder.value
        return isinstance(holder, ast.Name) and self._is_plain(target)

    def _path(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Name):
            return self._imported.get(node.id)
        if isinstance(node, ast.Subscript):
            return self._path(node.value)
        if isinstance(node, ast.Attribute) and (parent := self._path(node.value)):
            return f"{parent}.{node.attr}"
        return None

    def _is_plain(self, node: ast.AST) -> bool:
        if isinstance(node, ast.expr) and (path := self._path(node)):
            return lies_in(path, _FUNCTIONS) and "." in path
        if isinstance(node, ast.Name):
            return node.id in self._plain
        if isinstance(node, ast.Call) and self._path(node.func) in (
            "gymnasium.spaces.Box",
            "numpy.array",
            "logging.getLogger",
        ):
            return True  # Their arguments may name a library's dtype or constant, but their results are their own.
        return all(map(self._is_plain, ast.iter_child_nodes(node)))

    def _is_familiar(self, decorator: ast.expr) -> bool:
        function = decorator.func if isinstance(decorator, ast.Call) else decorator
        path = self._path(function)
        if path is None:  # ``@name.setter`` is a property's.
            return self._is_plain(function) or (isinstance(function, ast.Attribute) and function.attr == "setter")
        return package_of(path) in FAMILIAR and not path.endswith(".register")

    def _is_harmless_function(self, call: ast.Call) -> bool:
        function = call.func
        if path := self._path(function):
            return lies_in(path, _FUNCTIONS)
        if isinstance(function, ast.Name):
            return function.id in self._callable and function.id in self._plain
        if not isinstance(function, ast.Attribute) or function.attr in _SETTING_METHODS:
            return False
        keeps_arguments = function.attr not in ("setLevel", "add_argument", "format")
        return self._is_plain(call if keeps_arguments else function.value)
