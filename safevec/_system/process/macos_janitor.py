"""macOS: the keeper's stand-in, a child of the worker that outlives it.

It relays stderr, and when the worker or the trainer is gone it ends every process that carries the
worker's marker in its environment, or is in its session. macOS hides the environment of its own programs.
"""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil

from safevec._system.memory.ordering import fence
from safevec._system.memory.shared_file import SharedFile
from safevec._system.process import tree
from safevec._system.process.job_signals import JOB_SIGNALS
from safevec._system.process.relay import Relay
from safevec._system.process.status import DRAINED, StatusPage

_ORPHAN_GRACE = 3.0


def start(trainer: int, marker: str, status_file: SharedFile) -> subprocess.Popen[bytes]:
    """Start the janitor of the calling worker, and send the worker's stderr through it."""
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; from safevec._system.process.macos_janitor import watch; "
        f"watch({trainer}, {os.getpid()}, {marker!r})"
    )
    janitor = subprocess.Popen(
        [sys.executable, "-c", code],
        stdin=subprocess.PIPE,
        stdout=status_file.fd,
        env={name: value for name, value in os.environ.items() if name != marker},
    )
    assert janitor.stdin is not None
    os.dup2(janitor.stdin.fileno(), 2)
    return janitor


def watch(trainer_pid: int, worker_pid: int, marker: str) -> None:
    """Run the janitor. Its stdin is the worker's stderr, and its stdout is the status page."""
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    page = StatusPage(SharedFile(1))
    relay = Relay(0, page)
    drained = threading.Event()

    def read() -> None:
        relay.drain()
        fence()
        page.fields[DRAINED] = 1
        drained.set()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        trainer = psutil.Process(trainer_pid)
        worker = psutil.Process(worker_pid)
        while tree.running(trainer) and tree.running(worker):
            if drained.wait(0.25):
                time.sleep(0.01)
        tree.wait_for([worker], _ORPHAN_GRACE)
    except psutil.NoSuchProcess:
        pass
    tree.end(lambda: [*tree.marked(marker), *tree.in_our_session()])
    reader.join(1.0)
    relay.finish()
