"""Finds a file that packed environments both write because its name has the process's id or name in it.

Under the stock classes that tells environments apart. Here they would overwrite each other's results.
"""

import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from safevec._system.process.as_child import WORKER_NAME

_MOST_FILES = 1000  # The watch ends after so many, so that it does not grow with a long run.


def watch_files_named_by_process(running: Callable[[], int], on_shared: Callable[[str], None]) -> None:
    """From now on, tell ``on_shared`` of the first such file. ``running`` says which environment is running."""
    names_the_process = re.compile(rf"(?<!\d){os.getpid()}(?!\d)|{WORKER_NAME}")
    first_writers: dict[str, int] = {}
    is_done = False

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal is_done
        if event != "open" or is_done:
            return
        if threading.current_thread() is not threading.main_thread():  # It may belong to any of the environments.
            return
        file, _, flags = arguments
        if isinstance(file, int) or not isinstance(flags, int) or not flags & (os.O_WRONLY | os.O_RDWR):
            return
        path = os.fsdecode(file)
        # Linux names each process's own controls in /proc after its id.
        if path.startswith("/proc/") or not names_the_process.search(path):
            return
        is_shared = first_writers.setdefault(path, running()) != running()
        is_done = is_shared or len(first_writers) >= _MOST_FILES
        if is_shared:
            on_shared(path)

    sys.addaudithook(audit)
