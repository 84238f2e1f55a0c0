"""Runs the top level of the user's script, or of a helper module, again in a worker, for the settings that it makes.

Every statement runs, and ``confinement.py`` stops what would reach outside the process. A statement that is refused
something is cut short, and the user is warned, unless nothing can have been lost.
"""

import datetime
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from safevec._inheritance.rerun import own_settings
from safevec._inheritance.rerun.command_line import TrainersLists
from safevec._inheritance.rerun.confinement import (
    RerunContext,
    holding_back,
    is_rerunning,
    is_the_scripts_doing,
    rerunning,
    run_confined,
    temporary_folders,
)
from safevec._inheritance.rerun.refusals import STARTS_A_THREAD, OutsideError
from safevec._inheritance.source.statements import Statement, TopLevel

_print = print  # The script may replace the built-in one.


def run_whole(main: dict[str, str]) -> None:
    """Run the script as the stock classes do, with nothing stopped. The user has asked for that."""
    from multiprocess.spawn import prepare

    with rerunning():
        prepare(main)


def run_top_level(script: TopLevel, context: RerunContext) -> None:
    """Run the statements in a new ``__main__``, under the name that keeps the script's main block from running."""
    main = types.ModuleType("__mp_main__")
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    vars(main).update(__file__=script.path, __package__=script.package)
    run_statements(script, vars(main), context)


def run_statements(top_level: TopLevel, names: dict[str, Any], context: RerunContext) -> list[Statement]:
    """Run a top level with these globals, and warn if a setting may be lost. Return the statements that are missing."""
    names["print"] = _print_nothing
    environ = dict(os.environ)
    problems = []
    missing = []
    lists = TrainersLists()
    if top_level.arguments is not None:
        sys.argv[1:] = top_level.arguments
    with holding_back(context):
        for statement in top_level.statements:
            with _keeping(statement, environ, lists):
                # This comes first, so that `FOLDER = mkdtemp()` itself does get the trainer's folder.
                own_folders = temporary_folders()
                problem = _run_statement(statement, names, top_level.trainers_values)
                _take_trainers_names(statement, names, top_level.trainers_values, context.trainers_pid, own_folders)
            if problem is None:
                continue
            _take_trainers_values(statement.only_assigns, names, top_level.trainers_values)
            is_made_good = statement.only_assigns and all(name in names for name in statement.only_assigns)
            if statement.draws or not is_made_good:
                missing.append(statement)
                problems.append(f"line {statement.line}: {problem}")
    if not is_rerunning():  # Otherwise this is a helper, and the statements after its import may need its changes.
        lists.put_back()
    if names.get("print") is _print_nothing:
        del names["print"]
    if any(statement.draws or not statement.only_assigns for statement in missing):
        context.warn_once(
            f"rerun {top_level.path}",
            f"workers run the top level of {top_level.path} again, for its settings, and these statements were cut "
            "short there:\n  " + "\n  ".join(problems) + "\nMove what the environments do not need into the script's "
            "`if __name__ == '__main__':` block, and what they do need into the factory.",
        )
    return missing


@contextmanager
def _keeping(statement: Statement, environ: dict[str, str], lists: TrainersLists) -> Iterator[None]:
    """Keep the trainer's surroundings through this statement, or its own if it is per-process."""
    if statement.is_per_process:
        with own_settings.keeping_its_settings(environ), lists.giving_up_what_changes():
            yield
    else:
        with keeping_surroundings(environ):
            yield


def _take_trainers_values(wanted: tuple[str, ...], names: dict[str, Any], trainers_values: dict[str, bytes]) -> None:
    """Give these variables the trainer's values.

    Any that has none is removed, so that nothing is invented. A setting that needs one then fails, and is warned of.
    """
    for name in wanted:
        names.pop(name, None)
        if name in trainers_values:
            names[name] = pickle.loads(trainers_values[name])


@contextmanager
def keeping_surroundings(environ: dict[str, str]) -> Iterator[None]:
    """Afterwards, put back these variables and the working directory.

    A worker starts with those that the script had set by the end, and with ``env_vars`` over them. Code that the
    trainer ran before that must not undo them.
    """
    directory = _working_directory()
    yield
    os.environ.update({name: text for name, text in environ.items() if os.environ.get(name) != text})
    if directory is not None and _working_directory() != directory:
        os.chdir(directory)


def _working_directory() -> str | None:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


def _print_nothing(*values: Any, **settings: Any) -> None:
    """Stand in for the script's ``print``. The script may keep this in a wrapper of its own, so later it does print."""
    if not is_the_scripts_doing() or not _leads_to_the_console(settings.get("file") or sys.stdout):
        _print(*values, **settings)


def _leads_to_the_console(stream: Any) -> bool:
    """Return False if the script has redirected its output to a file, which it may read back. A tee is no file."""
    if stream is not sys.stdout and stream is not sys.stderr:
        return False
    if type(stream) is io.TextIOWrapper:
        with suppress(OSError):
            return stream.fileno() in (1, 2)
    return type(stream) is not io.StringIO


def _run_statement(statement: Statement, names: dict[str, Any], trainers_values: dict[str, bytes]) -> str | None:
    """Return why the statement was cut short, if a setting may have been lost by that."""
    try:
        refusals = run_confined(marshal.loads(statement.code), names)
    except OutsideError as error:
        assigned = statement.assigns_call_to
        known = [name for name in assigned or () if name in trainers_values]
        names.update({name: pickle.loads(trainers_values[name]) for name in known})
        if str(error) == STARTS_A_THREAD:  # The trainer's thread does nothing for this process.
            return f"it {error}, which runs only in the trainer"
        if statement.draws:
            return f"it {error}, and so may have missed a random draw"
        if statement.precedes_a_deletion:
            return f"it {error}, which the trainer has done already, and a later line may have deleted what that made"
        # If the call did nothing else, and the trainer has its results, then nothing is lost and nothing is invented.
        if assigned is not None and len(known) == len(assigned) and error.is_direct():
            return None
        return f"it {error}, which the trainer has done already"
    except (Exception, SystemExit) as error:
        return f"it raised {error!r:.200}"
    if refusals:
        return f"it {refusals[0]}, was refused that, and went on without it"
    return None


def _take_trainers_names(
    statement: Statement,
    names: dict[str, Any],
    trainers_values: dict[str, bytes],
    trainers_pid: int,
    own_folders: list[str],
) -> None:
    """Give the trainer's string, path or date to each variable that this statement has bound to one.

    Otherwise each worker would make folders and settings of its own from a time or a random name. A number stays the
    worker's own, since it may be a seed, which would make all environments draw alike. So does a path in one of
    ``own_folders``, since the object or the dict that it came from still leads to that temporary folder.
    """
    for name in statement.binds:
        if name in trainers_values and isinstance(names.get(name), str | os.PathLike | datetime.date):
            own = str(names[name])
            trainers = pickle.loads(trainers_values[name])
            # A name that differs only by the process id is meant to be each process's own.
            is_alike = own.replace(str(os.getpid()), str(trainers_pid)) == str(trainers)
            if not is_alike and not any(folder in own for folder in own_folders):
                names[name] = trainers
