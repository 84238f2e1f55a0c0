"""Warns of what an environment's module does again in each worker, where that undoes the trainer's work.

Such a module is run whole, since the environment needs it. So these things cannot be held back.
"""

import ast
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from safevec._inheritance.lost.volatile import CLOCKS, UNIQUE_NAMES
from safevec._inheritance.source.syntax import called_name, calls_in, executed, names_bound_by
from safevec._inheritance.source.users_modules import UsersModules, is_own_module
from safevec._warnings import warn

_IN_A_DATABASE = ("execute", "executescript")
_EXECUTORS = (*_IN_A_DATABASE, "system", "run", "call", "check_call", "Popen")
_DESTRUCTIVE = re.compile(r"\s*(drop table|delete from|rm( |$))", re.IGNORECASE)
_CHANGES_A_FILE = re.compile(r"rmtree|remove|unlink|dump|save\w*|write\w*|to_csv")  # These are functions' names.


def warn_of_repeated_imports(needed: Iterable[str], modules: UsersModules) -> None:
    """Read the top levels of the user's modules among these."""
    for name in sorted(filter(is_own_module, needed)):
        statements = modules.read(name).statements
        per_process = modules.per_process(name).statements
        in_every_process = [node for node in statements if node not in per_process]
        problems = [
            *_deletions(statements),
            *_variables_that_are_put_back(statements),
            *_timed_folders(in_every_process),
            *_emptied_logs(in_every_process),
            *_files_changed_at_the_exit(in_every_process),
        ]
        for line, problem in problems:
            warn(f"{name}, line {line}: {problem}")


def _deletions(statements: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    """Find deletions through a database or a program, which no guard sees at a restart."""
    calls = calls_in(statements)
    connections = [call for call in calls if called_name(call) == "connect"]
    if connections and all(":memory:" in ast.unparse(each) for each in connections):
        calls = [call for call in calls if called_name(call) not in _IN_A_DATABASE]
    for node in calls:
        if not (node.args and called_name(node) in _EXECUTORS):
            continue
        texts = [str(each.value) for each in ast.walk(node.args[0]) if isinstance(each, ast.Constant)]
        if texts and _DESTRUCTIVE.match(texts[0]):
            problem = (
                "this deletes data whenever the module is imported. The environments import it, so a restarted worker "
                "will delete what the run has written by then. Move that line into the script's "
                "`if __name__ == '__main__':` block."
            )
            yield node.lineno, problem


def _timed_folders(statements: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    """Find the folders that are named after the time, of which each worker would make its own."""
    timed: set[str] = set()  # These variables are made from a clock.
    assigned = names_bound_by(executed(statements))
    for statement in statements:
        nodes = list(executed([statement]))
        # `START.strftime(...)` reads no clock. Whether START is from one is seen where the module assigns it.
        formats = [node for node in nodes if isinstance(node, ast.Call) and _formats_one_of(node, assigned)]
        calls = {called_name(node) for node in nodes if isinstance(node, ast.Call) and node not in formats}
        reads = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        if calls.isdisjoint(CLOCKS) and reads.isdisjoint(timed):
            continue
        timed.update(names_bound_by(nodes))
        if calls & {"makedirs", "mkdir"}:
            problem = (
                "this makes a folder that is named after the time. The environments import the module, so each worker "
                "makes and uses a folder of its own. Make it in the script's `if __name__ == '__main__':` block, and "
                "give its name to the factory."
            )
            yield statement.lineno, problem
            return


def _formats_one_of(call: ast.Call, variables: Collection[str]) -> bool:
    match call.func:
        case ast.Attribute(ast.Name(variable), "strftime"):
            return variable in variables
    return False


def _emptied_logs(statements: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    """Find the files that ``open`` empties, and that stay open. The trainer has written to the same file."""
    kept = [node.value for node in executed(statements) if isinstance(node, ast.Assign)]
    for node in calls_in(statements):
        stays_open = called_name(node) == "open" and node in kept and "devnull" not in ast.unparse(node)
        if not stays_open:
            continue
        modes = [*node.args[1:2], *(each.value for each in node.keywords if each.arg == "mode")]
        if any(isinstance(mode, ast.Constant) and str(mode.value).startswith("w") for mode in modes):
            problem = (
                "this empties a log whenever the module is imported. The environments import it, so each worker erases "
                "what the trainer has logged so far. Move that line into the script's `if __name__ == '__main__':` "
                "block, or open the log to append."
            )
            yield node.lineno, problem


def _files_changed_at_the_exit(statements: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    """Find the exit code that saves or deletes files. A stock worker that is forked ends without running it."""
    called = set(map(called_name, calls_in(statements)))
    if not called.isdisjoint(UNIQUE_NAMES):  # Each process may be tidying a folder of its own.
        return
    definitions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for statement in statements:
        for handler in _exit_code(statement, definitions):
            mentioned = _names_in(handler)
            in_its_functions = [_names_in(definitions[name]) for name in mentioned & definitions.keys()]
            if any(map(_CHANGES_A_FILE.fullmatch, mentioned.union(*in_its_functions))):
                problem = (
                    "this saves or deletes files at the exit. The environments import the module, so each worker does "
                    "that too when it ends, with its own data. Do it in the script's `if __name__ == '__main__':` "
                    "block, or in the environment's close."
                )
                yield statement.lineno, problem
                return


def _exit_code(statement: ast.stmt, definitions: Mapping[str, ast.stmt]) -> Iterator[ast.AST]:
    """Yield what this statement leaves for the exit, by itself or through a function or a class that it calls."""
    nodes = list(executed([statement]))
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    nodes += [node for name in called & definitions.keys() for node in ast.walk(definitions[name])]
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("atexit.register", "weakref.finalize"):
            yield node
        elif isinstance(node, ast.FunctionDef):
            is_registered = "atexit.register" in map(ast.unparse, node.decorator_list)
            if is_registered or node.name == "__del__":
                yield node


def _names_in(tree: ast.AST) -> set[str]:
    """Return the variables and the attributes that this code mentions."""
    nodes = list(ast.walk(tree))
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    return variables | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _variables_that_are_put_back(statements: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    """Find the environment variables that the module sets, and that the trainer has changed since."""
    items = [node for node in executed(statements) if isinstance(node, ast.Subscript)]
    assignments = Counter(ast.unparse(each.slice) for each in items if isinstance(each.ctx, ast.Store))
    for statement in statements:
        match statement:
            case ast.Assign([ast.Subscript(holder, ast.Constant(str(variable)))], ast.Constant(value)):
                is_final = assignments[repr(variable)] == 1  # Otherwise the module itself may have changed it.
                if ast.unparse(holder).endswith("environ") and is_final and os.environ.get(variable) != value:
                    problem = (
                        f"this sets {variable}, which has been changed since. Each worker imports the module again, "
                        "and so has the module's value. Use os.environ.setdefault there."
                    )
                    yield statement.lineno, problem
