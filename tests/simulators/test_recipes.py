"""The recipes of docs/simulators.md, with each simulator killed in mid-episode."""

import ctypes.util
import functools
import glob
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from safevec import SafeSubprocVecEnv
from tests.processes import alive, kill_and_wait
from tests.support import recipe

pytestmark = pytest.mark.simulators


def step(venv):
    return venv.step(np.zeros(venv.num_envs, int))


def simulator_of(venv, env):
    return psutil.Process(venv.pids[env]).children(recursive=True)[-1].pid


def assert_survives(venv, victim):
    kill_and_wait(victim)
    _, _, dones, infos = step(venv)
    assert dones.tolist() == [False, True] and infos[1]["safevec.crash"]
    assert not step(venv)[2].any()


@pytest.mark.parametrize("victim", ["simulator", "worker"])
def test_vizdoom(victim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    litter = set(glob.glob("/dev/shm/ViZDoom*"))
    with SafeSubprocVecEnv([recipe("simulators.md", "ViZDoom")["make_doom"]] * 2) as venv:
        venv.reset()
        step(venv)
        simulator = simulator_of(venv, 1)
        assert_survives(venv, simulator if victim == "simulator" else venv.pids[1])
        assert not alive(simulator)
    assert venv.crashes[0].cause.startswith("ViZDoom" if victim == "simulator" else "SIGKILL")
    assert set(glob.glob("/dev/shm/ViZDoom*")) <= litter


def test_sumo(tmp_path):
    network = str(tmp_path / "grid.net.xml")
    subprocess.run([Path(sys.executable).with_name("netgenerate"), "--grid", "-o", network], check=True)
    with SafeSubprocVecEnv([functools.partial(recipe("simulators.md", "SUMO")["Traffic"], network)] * 2) as venv:
        venv.reset()
        step(venv)
        assert_survives(venv, simulator_of(venv, 1))
        assert step(venv)[0].tolist() == [[4], [2]]
    (report,) = venv.crashes
    assert report.cause.startswith("FatalTraCIError") and None not in report.new_ports != report.old_ports


@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGABRT, "UnityEnvironmentException"), (signal.SIGSTOP, "time-out")]
)
def test_unity(fault, cause, tmp_path, monkeypatch):
    client = f"{sys.prefix}/unity"
    player = tmp_path / "Player.x86_64"
    player.write_text(
        f'#!/bin/sh\nPYTHONPATH={client} exec {sys.executable} {Path(__file__).parent}/unity_player.py "$@"'
    )
    player.chmod(0o755)
    monkeypatch.syspath_prepend(client)
    factory = functools.partial(recipe("simulators.md", "Unity")["make_unity"], str(player))
    with SafeSubprocVecEnv([factory] * 2, seed=0, step_timeout=10) as venv:
        venv.reset()
        before = step(venv)[0]
        os.kill(int(before[1, 2]), fault)
        after, _, dones, infos = step(venv)
        assert dones.tolist() == [False, True] and (infos[1]["terminal_observation"] == before[1]).all()
        assert after[:, 1].tolist() == [2, 0] and after[1, 0] not in before[:, 0] and not alive(int(before[1, 2]))
    assert venv.crashes[0].cause.startswith(cause) and venv.crashes[0].new_ports == (after[1, 0],)
    assert not any(alive(int(pid)) for pid in after[:, 2])


def test_mujoco_renders_with_no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    backends = [name.lower() for name in ("OSMesa", "EGL") if ctypes.util.find_library(name)]
    if not backends:
        pytest.skip("needs OSMesa or EGL (Debian: libosmesa6)")
    with recipe("simulators.md", "MuJoCo with no display")["make_cheetahs"](backends[0]) as venv:
        venv.reset()
        venv.get_images()
        kill_and_wait(venv.pids[1])
        assert [(image.shape, image.std() > 5) for image in venv.get_images()] == [((480, 480, 3), True)] * 2


def test_mujoco_without_an_off_screen_setting_is_explained(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    with recipe("simulators.md", "MuJoCo with no display")["make_cheetahs"]("glfw") as venv:
        venv.reset()
        with pytest.raises(Exception, match=r"hint: There is no display.*MUJOCO_GL"):
            venv.render()
        assert not venv.step(np.zeros((2, 6)))[2].any()
