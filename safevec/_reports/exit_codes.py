"""Names for the ways in which a process ends."""

import signal
import sys

INTERRUPTED = (-2, 0xC000013A)  # These are the codes of a process that Ctrl-C has ended.

_LOWEST_STATUS = 0x80000000
_WINDOWS = {
    0x80000003: "breakpoint",
    0xC0000005: "access violation",
    0xC0000006: "in-page error",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC000012D: "out of memory",
    0xC0000135: "DLL not found",
    0xC0000139: "entry point not found",
    0xC000013A: "Ctrl-C",
    0xC0000142: "DLL failed to start",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or stack overrun",
    0xE06D7363: "uncaught C++ exception",
}
# Windows' C library ends a process with one of these codes, whichever signal it raised. The stack says which.
_RAISED_ON_WINDOWS = (3, 0xC0000409)
_SIGNALS = {"Segmentation fault": "SIGSEGV", "Aborted": "SIGABRT", "Illegal instruction": "SIGILL"}


def is_fault(code: int, stack: str = "") -> bool:
    """Return whether a process was ended by a signal or, on Windows, by an exception of the system's."""
    return code < 0 or code >= _LOWEST_STATUS or _raised(code, stack) is not None


def _raised(code: int, stack: str) -> str | None:
    if sys.platform == "win32" and code in _RAISED_ON_WINDOWS:
        return next((name for words, name in _SIGNALS.items() if f"Fatal Python error: {words}" in stack), None)
    return None


def name_of_exit(code: int, stack: str = "") -> str:
    """Return a name for an exit code, such as "SIGSEGV" or "exit code 3"."""
    if code < 0:
        try:
            return signal.Signals(-code).name
        except ValueError:
            return f"signal {-code}"
    if name := _raised(code, stack):
        return name
    if code in _WINDOWS:
        return f"exit code 0x{code:08X} ({_WINDOWS[code]})"
    return f"exit code 0x{code:08X}" if code >= _LOWEST_STATUS else f"exit code {code}"
