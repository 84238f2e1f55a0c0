import os
import signal
import sys

import psutil
import pytest
from hypothesis import HealthCheck, settings

from safevec._system.process.tree import running
from tests.processes import wait_until
from tests.support import SHARED, WINDOWS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or its idle threads spin through a third of each start
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with Ctrl-C ignored


if sys.platform != "linux":
    collect_ignore = [
        "simulators",
        "backends",
        *(f"system/test_{name}.py" for name in ("affinity", "endings", "schedulers")),
    ]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    share, shares = map(int, os.environ.get("TEST_SHARE", "0/1").split("/"))
    items[:] = items[share::shares]
    for item in items:
        if (WINDOWS and item.get_closest_marker("posix")) or (
            sys.platform != "linux" and item.get_closest_marker("linux")
        ):
            item.add_marker(pytest.mark.skip(reason="not for this system"))


def our_processes():
    found = set()
    for child in psutil.Process().children(recursive=True):
        try:
            if running(child) and any(name.startswith("SAFEVEC_WORKER_") for name in child.environ()):
                found.add(child)
        except psutil.Error:
            continue
    return found


def is_shared(process):
    """A fixture that outlives a test may replace a worker during it. It marks its workers with ``SHARED``."""
    try:
        return SHARED.keys() <= process.environ().keys()
    except psutil.Error:
        return False


@pytest.fixture(scope="module", autouse=True)
def no_shared_worker_is_left_running():
    yield
    wait_until(lambda: not any(map(is_shared, our_processes())), 10)


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    before = our_processes()
    yield
    wait_until(lambda: not {process for process in our_processes() - before if not is_shared(process)}, 10)


@pytest.fixture(params=["linux", "portable"] if sys.platform == "linux" else [sys.platform])
def either_system(request, monkeypatch):
    """Also with the fallbacks that macOS uses."""
    if request.param == "portable":
        monkeypatch.setenv("SAFEVEC_PORTABLE", "1")
    return request.param


@pytest.fixture
def one_torch_thread():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
