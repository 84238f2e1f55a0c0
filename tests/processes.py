"""Waits for processes, and kills them.

The tests' scripts import this, so it must not import pytest or hypothesis. Those would double a short script's time.
"""

import os
import time

import psutil

from safevec._system.process.tree import running


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return result


def alive(pid):
    try:
        return running(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


def kill_and_wait(pid):
    os.kill(pid, 9)
    wait_until(lambda: not alive(pid))
