"""Judges whether one of the user's modules may make a setting, and follows its calls into the user's other modules.

``script_analysis.py`` reads a single file, and knows only the dotted path of what is called. Here that path is looked
up among the trainer's objects, and the source of the function or class behind it is read in turn.
"""

import ast
import inspect
import sys
from types import FunctionType
from typing import Any

from safevec._inheritance.functions import rebound_globals
from safevec._inheritance.source.needed_modules import imports_anywhere
from safevec._inheritance.source.script_analysis import DATA_LIBRARIES, UNKNOWN, Effect, analyse
from safevec._inheritance.source.syntax import executed, lies_in, names_bound_by, package_of
from safevec._inheritance.source.users_modules import UsersModules, is_own_module, own_source, packages_around
from safevec._inheritance.values import attributes
from safevec._system.imports import module_of

Code = FunctionType | type
_Definition = ast.FunctionDef | ast.ClassDef
# A function that makes a run repeatable calls these.
_SEEDING = (
    *("random.seed", "numpy.random.seed", "stable_baselines3.common.utils.set_random_seed"),
    *("torch.manual_seed", "torch.cuda", "torch.backends", "torch.use_deterministic_algorithms"),
)


class SettingFinder:
    """Finds the settings in the user's code.

    A call into a library counts if its result is dropped, or if its name is a setter's. Any other is taken for data.
    """

    def __init__(self, modules: UsersModules) -> None:
        self._modules = modules
        self._judged: dict[int, bool] = {}  # For the id of a function or a class, this says if it may make a setting.
        self._effects: dict[int, list[Effect]] = {}  # These go by the same id.

    def may_make_a_setting(self, name: str) -> bool:
        """Return whether importing this module may change anything but the module itself."""
        return (
            bool(self.settings(name))
            or any(map(self._may_set, self._classes_made_in(name)))
            or bool(classes_that_are_looked_for(vars(sys.modules[name]), name))
            or self._modules.per_process(name).does_more_than_import()
        )

    def settings(self, name: str) -> list[Effect]:
        """Return the places at this module's top level that may make a setting."""
        return [each for each in self._modules.read(name).findings.effects if self._is_setting(each)]

    def is_harmless_call(self, effect: Effect) -> bool:
        """Return whether this calls a function of the user's, such as ``setup_logging``, that makes no lost setting."""
        code = _code_behind(effect.path)
        replaces_it = not effect.is_call and UNKNOWN not in effect.path  # It is like `config.reward = dense`.
        if not isinstance(code, FunctionType) or replaces_it or self._may_set(code):
            return False
        if UNKNOWN in effect.path and (changes_a_singleton(effect) or code.__name__.startswith("get")):
            return not effect.is_setting  # The line changes what the function has fetched, which is no new object.
        # What a function does to its arguments is not followed. One that sets up logging only reads them.
        return not effect.passes_an_import or "logging" in code.__code__.co_names

    def effects_behind(self, call: Effect) -> list[tuple[str, Effect]]:
        """If the script calls a function of the user's here, return what that changes, each with the module's name."""
        code = _function_called_by_script(call)
        if code is None:
            return []
        return [(code.__module__, each) for each in self._effects_in(code)]

    def only_seeds(self, call: Effect) -> bool:
        """Return whether the script calls a function like ``utils.set_seed``, which seeds and sets nothing else."""
        code = _function_called_by_script(call)
        if code is None or self._keeps_state(code):
            return False
        settings = [each for each in self._effects_in(code) if self._is_setting(each)]
        return bool(settings) and all(lies_in(each.path, _SEEDING) for each in settings)

    def _classes_made_in(self, name: str) -> set[type]:
        """Return the user's classes whose objects this module's variables hold, however it came to make them."""
        variables = vars(sys.modules[name])
        objects = [variables.get(each) for each in names_bound_by(executed(self._modules.read(name).statements))]
        users = [each for each in objects if is_own_module(module_of(type(each)))]
        parts = [part for each in users for part in attributes(each).values()]
        return {type(each) for each in (*users, *parts) if is_own_module(module_of(type(each)))}

    def _is_setting(self, effect: Effect) -> bool:
        code = _code_behind(effect.path)
        if code is None or effect.path.rpartition(".")[2].startswith("register"):
            return effect.is_setting
        # In `config = Config()` and then `config.size = 1`, the second line changes only the module's own data.
        is_on_a_new_object = isinstance(code, type) and UNKNOWN in effect.path
        if effect.is_for_its_effect and not is_on_a_new_object:
            return not self.is_harmless_call(effect)
        if isinstance(code, type) and not is_on_a_new_object and self._changes_its_object(code, effect.path):
            return True
        return self._may_set(code)

    def _changes_its_object(self, cls: type, path: str) -> bool:
        """Return whether the method at this path may change an object that was there before, such as a registry."""
        name = path.rpartition(".")[2]
        if name == cls.__name__:  # The class itself is called.
            return False
        inside = (node for base in cls.__mro__ if is_own_module(base.__module__) for node in self._nodes_of(base))
        methods = [node for node in inside if isinstance(node, ast.FunctionDef) and node.name in (name, "__call__")]
        return any(_changes_self(node) for method in methods for node in ast.walk(method))

    def _definitions_of(self, code: Code) -> list[ast.stmt]:
        name = package_of(code.__qualname__)
        nodes = executed(self._modules.read(code.__module__).statements)
        return [node for node in nodes if isinstance(node, _Definition) and node.name == name]

    def _nodes_of(self, code: Code) -> list[ast.AST]:
        return [node for definition in self._definitions_of(code) for node in ast.walk(definition)]

    def _may_set(self, code: Code) -> bool:
        """Return whether calling this function, or any method of this class, may change something that outlives it."""
        if id(code) not in self._judged:
            self._judged[id(code)] = False  # This is the answer if it calls itself.
            parts = code.__mro__ if isinstance(code, type) else [code]
            self._judged[id(code)] = any(self._source_may_set(each) for each in parts if is_own_module(each.__module__))
        return self._judged[id(code)]

    def _source_may_set(self, code: Code) -> bool:
        home = code.__module__
        definitions = self._definitions_of(code)
        if self._keeps_state(code):
            return True
        imported = self._modules.imported_with(imports_anywhere(definitions, sys.modules[home].__package__))
        if any(map(self.may_make_a_setting, imported)):
            return True
        return any(map(self._is_setting, self._effects_in(code)))

    def _keeps_state(self, code: Code) -> bool:
        is_closure = "<locals>" in code.__qualname__ and bool(getattr(code, "__closure__", None))
        return is_closure or any(isinstance(node, ast.Global) for node in self._nodes_of(code))

    def _effects_in(self, code: Code) -> list[Effect]:
        if id(code) not in self._effects:
            self._effects[id(code)] = self._read_effects(code)
        return self._effects[id(code)]

    def _read_effects(self, code: Code) -> list[Effect]:
        home = code.__module__
        statements = self._modules.read(home).statements
        # The bodies are read as if they stood in a module that imports everything from theirs. So a change to one of
        # their module's variables is a setting.
        from_home = ast.ImportFrom(home, [ast.alias(name) for name in vars(sys.modules[home])], 0)
        preamble = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom | ast.Assign)]
        bodies = [part for node in self._nodes_of(code) if isinstance(node, ast.FunctionDef) for part in node.body]
        tree = ast.Module([ast.fix_missing_locations(from_home), *preamble, *bodies], [])
        effects = analyse(tree, sys.modules[home].__package__).effects
        lines = {part.lineno for part in bodies}
        return [each for each in effects if each.statement_line in lines]


def _changes_self(node: ast.AST) -> bool:
    """Return whether this assigns into ``self`` or ``cls``, or makes a call on one of them for its effect."""
    is_stored = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    return (is_stored or isinstance(node, ast.Expr)) and ast.unparse(node).startswith(("self.", "self[", "cls."))


def _code_behind(path: str) -> Code | None:
    """Return the user's function or class that this path leads into."""
    homes = [name for name in packages_around(path) if is_own_module(name)]
    if not homes:
        return None
    value = vars(sys.modules[homes[-1]]).get(package_of(path.removeprefix(f"{homes[-1]}.")))
    value = inspect.getattr_static(value, "__wrapped__", value)
    code: Any = value if issubclass(type(value), Code) else type(value)  # An object stands for its class.
    return code if is_own_module(code.__module__) else None


def _function_called_by_script(call: Effect) -> FunctionType | None:
    """Return the user's function that the script calls here, if it calls one."""
    code = _code_behind(call.path)
    return code if call.is_call and isinstance(code, FunctionType) else None


def changes_a_singleton(effect: Effect) -> bool:
    """Return whether this assigns into the one object that a function of the user's hands to every caller.

    The object lies in a cache or a closure, or is made at the first call, so the comparison of modules misses it.
    """
    module, _, name = effect.path.partition(f".{UNKNOWN}")[0].rpartition(".")
    changes = not effect.is_call or effect.path.endswith(".update")
    if not changes or UNKNOWN not in effect.path or not is_own_module(module):
        return False
    function = vars(sys.modules[module]).get(name)
    if not isinstance(function, FunctionType):
        return hasattr(type(function), "cache_info")
    return bool(rebound_globals(function)) or function.__closure__ is not None


def classes_that_are_looked_for(variables: dict[str, Any], module: str) -> list[str]:
    """Return the names of this module's classes that may be registered by their base or their metaclass."""
    classes = {name: each for name, each in variables.items() if issubclass(type(each), type)}
    return [name for name, cls in classes.items() if module_of(cls) == module and _is_looked_for(cls)]


def _is_looked_for(cls: type) -> bool:
    homes = {base.__module__ for base in cls.__mro__} - {cls.__module__}
    looks = any(word in own_source(home) for home in homes for word in ("__subclasses__", "__init_subclass__"))
    metaclass = type(cls).__module__
    # YAML's metaclass registers a tag, though the rest of that library only makes data.
    registers = package_of(metaclass) == "yaml" or package_of(metaclass) not in DATA_LIBRARIES
    return looks or (registers and metaclass != cls.__module__)
