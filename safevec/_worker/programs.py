"""Lets the programs that an environment has started finish at its close, such as an encoder that writes a video."""

import atexit
import gc
import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from safevec._worker.parent import Parent

# This is half of the time that a worker has after its close, so that it still exits in order and flushes its files.
_SECONDS = 1.0


class Programs:
    """This waits for the environments' programs at the worker's exit.

    Make it before the environments. Exit handlers run last to first, so theirs can then end some programs beforehand.
    """

    def __init__(self, parent: Parent) -> None:
        self.may_finish = False  # This stays False after a fault, so that the restart does not wait.
        self._parent = parent
        self._pid = os.getpid()
        self._ours = _running_programs()  # On macOS, one watches over the worker.
        atexit.register(self._wait)

    def _wait(self) -> None:
        is_a_fork = os.getpid() != self._pid  # A fork inherits this exit handler, but not the programs.
        if not self.may_finish or is_a_fork:
            return
        programs = _running_programs() - self._ours
        for program in programs:
            if program.stdin is not None:  # It may be waiting for the end of its input, which our exit would bring.
                with suppress(OSError):
                    program.stdin.close()
        deadline = time.monotonic() + _SECONDS
        try:
            for program in programs:
                program.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._parent.warn_once(
                "programs at close",
                "an environment had closed, but a program that it had started went on running, and was ended. Its work "
                "may be unfinished. Stop it or wait for it in the environment's close.",
            )


def _running_programs() -> "set[subprocess.Popen[Any]]":
    """Return the running programs that this process has started through ``subprocess``.

    Its other children, such as multiprocessing's resource tracker, end only after it, and must not be waited for.
    """
    if not _may_have_children():  # The search takes a tenth of a second once torch is imported.
        return set()
    # ``isinstance`` would ask each object for its ``__class__``, which makes a lazy proxy load, or a dead one raise.
    programs = [each for each in gc.get_objects() if issubclass(type(each), subprocess.Popen)]
    started = [each for each in programs if getattr(each, "pid", None)]  # One whose start failed has no process id.
    return {each for each in started if each.poll() is None}


def _may_have_children() -> bool:
    """Return False if the system says that this process has no child. No child is reaped."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True
