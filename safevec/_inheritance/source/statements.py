"""A top level as a worker runs it again: compiled one statement at a time, so that one can fail alone."""

import ast
import marshal
import pickle
import re
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import PurePath
from typing import Any, NamedTuple

from safevec._inheritance.source.syntax import called_name, calls_in, executed, names_bound_by, without_main_block

_LONGEST_VALUE = 64 * 1024
# These match the names of functions, in ``random``, numpy and torch alike.
_SEEDS = re.compile(r"\w*seed\w*|default_rng|RandomState|Random")
_DRAWS = re.compile(r"rand\w*|getrandbits|integers|choices?|sample|uniform|gauss|\w*normal|permutation|shuffle")
# This matches a call's whole dotted name, since a bare ``remove`` or ``rename`` may be a list's or a table's.
_DELETERS = re.compile(r"(.*\.)?(rmtree|unlink|rmdir|cleanup)|os\.(remove|rename|replace)|shutil\.move")
_DELETING_PROGRAM = re.compile(r"(rm|mv)( |$)")  # This matches the start of a command line.


class Statement(NamedTuple):
    """One statement of a top level."""

    line: int
    code: bytes  # It is compiled, and marshalled.
    # If it is a single call, alone or assigned, this has the names that it assigns. Otherwise it is None.
    assigns_call_to: tuple[str, ...] | None = None
    binds: tuple[str, ...] = ()  # If one of these gets a string, a path or a date, the trainer's takes its place.
    is_per_process: bool = False  # It tells processes apart, so what it sets is the worker's own.
    only_assigns: tuple[str, ...] = ()  # If it does nothing but give values to variables, this has their names.
    draws: bool = False  # It draws from a generator that may be seeded, so later draws differ if it is cut short.
    precedes_a_deletion: bool = False  # A later statement deletes files, so those that this one made may be gone.


class TopLevel(NamedTuple):
    """The statements that the script, or a helper module, had run when the environments were made."""

    path: str
    package: str | None
    statements: list[Statement]
    trainers_values: dict[str, bytes]  # These are its plain variables, pickled.
    arguments: list[str] | None = None  # If the script changes ``sys.argv``, it has found these there.

    def plain(self) -> tuple[Any, ...]:
        """Return this as a recording keeps it. The variables are left out, since they may be secrets."""
        return self.path, self.package, list(map(tuple, self.statements)), {}, self.arguments

    @classmethod
    def read(cls, plain: tuple[Any, ...]) -> "TopLevel":
        """Undo ``plain``. A recording of version 1 has all statements by their position, and lists those to run."""
        path, package, statements, *rest = plain
        if isinstance(statements, dict):
            needed = {*rest[0], *(key for keys in rest[1].values() for key in keys)}
            return cls(path, package, [Statement(key[0], statements[key]) for key in sorted(needed)], {})
        # An older recording, and its statements, may lack the last fields, which then have their defaults.
        return cls(path, package, [Statement(*each) for each in statements], *rest)


def compile_top_level(
    nodes: list[ast.stmt],
    path: str,
    variables: dict[str, Any],
    per_process: Collection[ast.stmt],
    shared_names: Collection[str],
    without_settings: Collection[ast.stmt] = (),
) -> TopLevel:
    """Compile these statements, apart from a main block. ``variables`` are their globals in the trainer.

    Those in ``shared_names`` get the trainer's value in a worker, so that a name with the time in it is one name.
    ``without_settings`` are the statements that are known to change no other module.
    """
    futures = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    rerun_nodes = without_main_block(nodes)
    is_seeded = _calls_any(_SEEDS, rerun_nodes)
    deletions = list(filter(_deletes_files, rerun_nodes))
    statements: list[Statement] = []
    for node in rerun_nodes:
        # Any string that is compiled alone would become the docstring.
        is_later_string = bool(statements) and isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_later_string:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given the source's warnings already.
            code = compile(ast.Module([*futures, node] if statements else [node], []), path, "exec", dont_inherit=True)
        if node in per_process:  # None of the trainer's results stands in for its own.
            statements.append(Statement(node.lineno, marshal.dumps(code), is_per_process=True))
            continue
        assigned = names_bound_by(executed([node])) if isinstance(node, ast.Assign | ast.AnnAssign) else []
        binds = tuple(name for name in assigned if name in shared_names)
        only_assigns = _only_assigns(node) if node in without_settings else ()
        has_a_later_deletion = any(node.lineno <= each.lineno for each in deletions)
        statement = Statement(
            node.lineno,
            marshal.dumps(code),
            assigns_call_to=_assigns_call_to(node),
            binds=binds,
            only_assigns=only_assigns,
            draws=is_seeded and _calls_any(_DRAWS, [node]),
            precedes_a_deletion=has_a_later_deletion and node not in deletions,
        )
        statements.append(statement)
    wanted = {name for each in statements for name in (*each.binds, *each.only_assigns, *(each.assigns_call_to or ()))}
    simple = {name: variables[name] for name in wanted if name in variables and _is_simple(variables[name])}
    values = {name: pickled for name, value in simple.items() if len(pickled := pickle.dumps(value)) <= _LONGEST_VALUE}
    return TopLevel(path, variables.get("__package__"), statements, values)


def bound_once(statements: list[ast.stmt]) -> set[str]:
    """Return the variables that just one of these statements assigns, as a ``try`` does in both its branches."""
    times = Counter(name for statement in statements for name in set(names_bound_by(ast.walk(statement))))
    return {name for name in times if times[name] == 1}


def has_plain_values(statement: ast.stmt, shared_names: Collection[str], variables: dict[str, Any]) -> bool:
    """Return whether the trainer can give a worker every value that this statement assigns."""
    names = names_bound_by(executed([statement]))
    return all(name in shared_names and name in variables and _is_simple(variables[name]) for name in names)


def _calls_any(functions: re.Pattern[str], statements: list[ast.stmt]) -> bool:
    return any(functions.fullmatch(called_name(call) or "") for call in calls_in(statements))


def _deletes_files(statement: ast.stmt) -> bool:
    """Return whether this plainly deletes or moves a file or a folder."""
    calls = calls_in([statement])
    first_arguments = [node for call in calls for argument in call.args[:1] for node in ast.walk(argument)]
    texts = [str(node.value) for node in first_arguments if isinstance(node, ast.Constant)]
    by_a_function = any(_DELETERS.fullmatch(ast.unparse(call.func)) for call in calls)
    return by_a_function or any(map(_DELETING_PROGRAM.match, texts))


def _assigns_call_to(node: ast.stmt) -> tuple[str, ...] | None:
    """See ``Statement.assigns_call_to``."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return ()
    if isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
        return tuple(names_bound_by(node.targets))
    return None


def _only_assigns(statement: ast.stmt) -> tuple[str, ...]:
    """See ``Statement.only_assigns``."""
    nodes = list(executed([statement]))
    for node in nodes:
        changes_an_object = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        if changes_an_object or isinstance(node, ast.Expr | ast.Import | ast.ImportFrom):
            return ()
    return tuple(names_bound_by(nodes))


def _is_simple(value: Any) -> bool:
    kind = type(value)  # A lazy object would load itself if it were asked for its ``__class__``.
    is_path = issubclass(kind, PurePath) and kind.__module__.startswith("pathlib")
    if is_path or kind in (type(None), bool, int, float) or kind.__module__ == "datetime":
        return True
    if kind is tuple:
        return len(value) < 100 and all(map(_is_simple, value))
    return kind in (str, bytes) and len(value) <= _LONGEST_VALUE
