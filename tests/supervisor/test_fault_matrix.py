"""Every kind of fault in every phase, packed or not, with real processes."""

import functools
import os
import signal
import warnings

import numpy as np
import psutil
import pytest

from safevec import SafeSubprocVecEnv
from tests.envs import Counter, Fault, strike_once
from tests.processes import alive, wait_until
from tests.support import KILLED

CAUSES = {
    "segfault": "SIGSEGV",
    "abort": "SIGABRT",
    "kill": KILLED,
    "os_exit": "exit code 3",
    "sys_exit": "exit code 4",
    "hang": "time-out after",
    "lost": "ConnectionResetError: the simulator went away",
}
LENGTH = 3


def quick_or_long(*values, quick):
    return pytest.param(*values, marks=() if quick else pytest.mark.long, id="-".join(map(str, values)))


# A death and an exception each take their own way. A hang ends as a death, and the other kinds differ only in cause.
QUICK = [("segfault", True), ("lost", False)]
pytestmark = pytest.mark.parametrize(
    ("kind", "packed"),
    [quick_or_long(kind, packed, quick=(kind, packed) in QUICK) for kind in CAUSES for packed in (False, True)],
)


class Scene:
    """The last environment is the victim. Environment 0, in another worker, must notice nothing."""

    def __init__(self, kind, packed, *faults):
        self.kind, self.count = kind, 4 if packed else 2
        self.victim, self.lost = self.count - 1, list(range(self.count // 2, self.count))
        faults = [Fault(kind, place, at, (self.victim,), (life,)) for place, at, life in faults]
        starting = kind == "hang" and (not faults or any(fault.place == "build" for fault in faults))
        self.venv = SafeSubprocVecEnv(
            [functools.partial(Counter, *faults, length=LENGTH)] * self.count,
            n_workers=2,
            seed=7,
            spares=0,
            crash_reward=-2.0,
            step_timeout=1.0 if kind == "hang" else 60,
            start_timeout=4.0 if starting else 60,
            close_timeout=0.5 if kind == "hang" else 60,
        )
        self.twin = Counter(length=LENGTH)

    def __enter__(self):
        self.observations = self.venv.reset()
        assert (self.observations[0] == self.twin.reset(seed=7)[0]).all()
        return self

    def __exit__(self, *_):
        self.venv.close()

    def step(self):
        self.before = self.observations
        self.observations, self.rewards, self.dones, self.infos = self.venv.step(np.zeros(self.count, int))
        expected, _, done, _, _ = self.twin.step(0)
        assert (self.observations[0] == (self.twin.reset()[0] if done else expected)).all()
        assert (self.rewards[0], self.dones[0]) == (1, done) and "safevec.crash" not in self.infos[0]

    def step_plainly(self, times=1):
        for _ in range(times):
            self.step()
            assert not any("safevec.crash" in info for info in self.infos)

    def step_into_truncation(self, restarts=1):
        self.step()
        for env in self.lost:
            info = self.infos[env]
            assert (self.rewards[env], self.dones[env], info["TimeLimit.truncated"]) == (-2, True, True)
            assert info["safevec.crash"] is True and info["is_success"] is False and "steps" in info
            assert (info["terminal_observation"] == self.before[env]).all()
            assert self.observations[env, :3].tolist() == [env, restarts, 0]
        assert self.venv.get_attr("actions", self.lost) == [[]] * len(self.lost)
        new_seeds = self.venv.crashes[-1].new_seeds
        assert list(map(set, self.venv.get_attr("seeds", self.lost))) == [{seed} for seed in new_seeds]
        self.step_plainly()

    def assert_reported(self, *operations):
        assert [report.operation for report in self.venv.crashes] == list(operations)
        for report in self.venv.crashes:
            assert report.cause.startswith(CAUSES[self.kind]) and not alive(report.pid)
            assert (report.envs, report.env) == (tuple(self.lost), self.victim)
            assert report.stderr.endswith("last words\n")
            assert ("in strike" in report.stack) == (self.kind not in ("kill", "os_exit"))


def test_start(kind, packed, tmp_path):
    class Bomb:
        def __call__(self, *_):
            pass

        def __reduce__(self):
            return strike_once, (kind, str(tmp_path / "struck"))

    with np.errstate(call=Bomb()), Scene(kind, packed).venv as venv:
        (report,) = venv.crashes
        assert (report.operation, report.cause[:8]) == ("start", CAUSES[kind][:8])
        assert venv.reset()[:, 2].tolist() == [0] * venv.num_envs
        assert not venv.step(np.zeros(venv.num_envs, int))[2].any()


def test_build(kind, packed):
    with Scene(kind, packed, ("build", 1, 0)) as scene:
        scene.step_plainly()
        scene.assert_reported("build")
        assert scene.venv.get_attr("seeds", scene.victim) == [[7 + scene.victim]]


def test_reset(kind, packed):
    with Scene(kind, packed, ("reset", 1, 0)) as scene:
        scene.step_plainly()
        scene.assert_reported("reset")
        assert scene.venv.get_attr("seeds", scene.victim) == [[scene.venv.crashes[0].new_seeds[-1]]]


def test_step(kind, packed):
    with Scene(kind, packed, ("step", 2, 0)) as scene:
        scene.step_plainly()
        scene.step_into_truncation()
        scene.assert_reported("step")
        assert scene.venv.restarts == [int(env in scene.lost) for env in range(scene.count)]


def test_automatic_reset(kind, packed):
    with Scene(kind, packed, ("reset", 2, 0)) as scene:
        scene.step_plainly(LENGTH - 1)
        scene.step()
        for env in scene.lost:
            info = scene.infos[env]
            assert (scene.rewards[env], scene.dones[env], info["TimeLimit.truncated"]) == (1, True, False)
            assert info["safevec.crash"] is True and info["is_success"] is True
            assert info["terminal_observation"][:3].tolist() == [env, 0, LENGTH]
            assert scene.observations[env, :3].tolist() == [env, 1, 0]
        scene.step_plainly()
        scene.assert_reported("autoreset")


def test_env_method(kind, packed):
    with Scene(kind, packed, ("call", 1, 0)) as scene:
        scene.step_plainly()
        assert scene.venv.env_method("set_level", 3) == [3] * scene.count
        scene.step_into_truncation()
        scene.assert_reported("call of 'set_level'")


def test_render(kind, packed):
    with Scene(kind, packed, ("render", 1, 0)) as scene:
        scene.step_plainly()
        assert [image.min() for image in scene.venv.get_images()] == [200] * scene.count
        scene.step_into_truncation()
        scene.assert_reported("render")


@pytest.mark.posix
def test_idle(kind, packed, capfd):
    with Scene(kind, packed, ("idle", 1, 0)) as scene:
        scene.step_plainly()
        pid = scene.venv.pids[-1]
        wait_until(lambda: psutil.Process(pid).status() == "sleeping")
        os.kill(pid, signal.SIGUSR2)
        wait_until(lambda: "last words" in capfd.readouterr().err)
        scene.step_into_truncation()
        (report,) = scene.venv.crashes
        assert (report.operation, report.env) == ("idle", None if packed else scene.victim)
        assert report.cause.startswith("exit code 1" if kind == "lost" else CAUSES[kind])


def test_close(kind, packed):
    with warnings.catch_warnings(record=True) as caught, Scene(kind, packed, ("close", 1, 0)) as scene:
        warnings.simplefilter("always")
        pids = scene.venv.pids
    assert not any(map(alive, pids))
    if kind == "hang":
        assert any("did not close in time" in str(warning.message) for warning in caught)
    else:
        scene.assert_reported("close")


def test_the_recovery_itself(kind, packed):
    with Scene(kind, packed, ("step", 2, 0), ("build", 1, 1), ("reset", 1, 2)) as scene:
        scene.step_plainly()
        scene.step_into_truncation(restarts=3)
        scene.assert_reported("step", "build", "autoreset")
