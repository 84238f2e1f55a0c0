"""Warns of the files and folders that a top level creates when it runs again in a worker.

The trainer has run the same code, so a file is new only if its name differs each time, or if the trainer has removed it
since. Either way, code that lists the folder would find more than the script meant it to. An empty one counts too,
since it may be a marker, or take a run's number. They are made all the same, since the top level may read them again,
or hand their names to the environments.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MOST_SHOWN = 3


class NewFiles:
    """Remembers the files that are made while ``is_repeating`` says that the trainer has run the same code."""

    def __init__(self, is_repeating: Callable[[], bool], warn_once: Callable[[str, str], None]) -> None:
        self._is_repeating = is_repeating
        self._warn_once = warn_once
        self._created: dict[Path, None] = {}

    def note_created(self, path: Any) -> None:
        """Note a file or a folder that has really been made."""
        if self._is_repeating():
            self._created[Path(os.path.abspath(os.fsdecode(path)))] = None

    def warn_of_those_left(self) -> None:
        """Warn of those that are still there, unless they are temporary. A new folder stands for all that is in it."""
        outermost = [path for path in self._created if path.parent not in self._created]
        left = [str(path) for path in outermost if os.path.lexists(path) and not _is_temporary(path)]
        if left:
            self._warn_once(
                "files left by a rerun",
                f"a worker has run a top level again, and has so made files or folders that the trainer does not "
                f"have: {', '.join(left[:_MOST_SHOWN])}. Move the code that makes them into the script's "
                "`if __name__ == '__main__':` block.",
            )


def _is_temporary(path: Path) -> bool:
    """Return whether this lies in the temporary folder, and not in a project that itself lies there."""
    temporary = Path(tempfile.gettempdir())
    is_in_the_project = path.is_relative_to(Path.cwd()) and temporary in Path.cwd().parents
    return path.is_relative_to(temporary) and not is_in_the_project
