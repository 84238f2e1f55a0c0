import os

import psutil
import pytest
from hypothesis import HealthCheck, settings

from safevec._system.tree import running
from tests.support import wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def our_processes():
    found = set()
    for child in psutil.Process().children(recursive=True):
        try:
            if running(child) and any(name.startswith("SAFEVEC_WORKER_") for name in child.environ()):
                found.add(child)
        except psutil.Error:
            continue
    return found


@pytest.fixture(autouse=True)
def nothing_is_left_running(request):
    before = our_processes()
    yield
    if "pool" not in request.fixturenames:  # a shared one, which may have replaced a worker
        wait_until(lambda: not our_processes() - before, 10)


@pytest.fixture(params=["linux", "portable"])
def either_system(request, monkeypatch):
    """Also with the fallbacks that macOS and Windows use."""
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
