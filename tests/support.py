"""What many tests need."""

import functools
import gc
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
WINDOWS = sys.platform == "win32"
SHARED = {"SHARED_BETWEEN_TESTS": "1"}  # These are the ``env_vars`` of workers that several tests use.
KILLED = "exit code 9" if WINDOWS else "SIGKILL"  # the cause, after a kill


def environ(**more):
    return {**os.environ, "PYTHONPATH": str(ROOT), **more}


def write_script(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source), encoding="utf-8")
    return folder / name


def run_python(folder, *arguments, expect=0, timeout=110, **settings):
    settings.setdefault("env", environ())
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True, timeout=timeout, **settings
    )
    assert done.returncode == expect, f"{done.stdout}\n{done.stderr}"
    return done


def write_modules(folder, **sources):
    for name, source in sources.items():
        write_script(folder, source, f"{name}.py")


def run_script(folder, source, **settings):
    return run_python(folder, write_script(folder, source), **settings)


@contextmanager
def started_script(folder, source, **more_environ):
    process = subprocess.Popen(
        [sys.executable, write_script(folder, source)],
        cwd=folder,
        env=environ(**more_environ),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        for stream in (process.stdin, process.stdout, process.stderr):
            stream.close()


@contextmanager
def no_garbage_collection():
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def interrupt_after(seconds):
    """A real ``KeyboardInterrupt``, between whichever two lines are running then.

    Python drops an exception that is raised in a finaliser. So no garbage is collected meanwhile, or the finalisers of
    what earlier tests left behind could take the interrupt.
    """
    send = signal.raise_signal if WINDOWS else functools.partial(signal.pthread_kill, threading.main_thread().ident)
    timer = threading.Timer(seconds, send, (signal.SIGINT,))
    with no_garbage_collection():
        try:
            timer.start()
            yield
        finally:
            timer.cancel()
            timer.join()


def assert_same(ours, theirs):
    """Equal in value, type and dtype."""
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, tuple | list) or (isinstance(ours, np.ndarray) and ours.dtype == object):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    else:
        assert ours == theirs


def code_blocks(page):
    """The page's runnable Python examples, each with the heading above it."""
    heading, blocks = "", []
    for found in re.finditer(
        r"^#+ ([^\n]*)|^(<!-- not run -->\n)?```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
    ):
        heading = found[1] or heading
        if found[3] == "python" and not found[2]:
            blocks.append((heading, found[4]))
    return blocks


def recipe(page, heading):
    """What an example defines, as if it stood in the user's script."""
    names = {"__name__": "__main__"}
    exec(compile(dict(code_blocks(ROOT / "docs" / page))[heading], page, "exec"), names)
    return names


def long(*values):
    """Return a case that only ``make test-long`` runs, since a quicker one of its kind is in ``make test``."""
    return pytest.param(*values, marks=pytest.mark.long)
