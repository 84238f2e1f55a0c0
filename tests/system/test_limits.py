import functools
import os
import subprocess
import sys

import gymnasium
import pytest

from safevec import SafeVecError, SafeVectorEnv
from tests.envs import Scripted
from tests.support import environ, run_script, started_script, write_script


@pytest.mark.long
@pytest.mark.posix
def test_a_thousand_environments_fit_in_256_open_files(tmp_path):
    done = run_script(
        tmp_path,
        """
        import resource, gymnasium
        from safevec import SafeVecError, SafeVectorEnv

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with SafeVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 1000, n_workers=2) as envs:
            envs.reset(seed=0)
            print(sum(envs.step(envs.action_space.sample())[1].sum() for _ in range(3)))
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        try:
            SafeVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 20)
        except SafeVecError as error:
            print(error)
        """,
    )
    assert done.stdout.startswith("3000.0\ncannot start the worker") and "n_workers='auto'" in done.stdout


def test_memory_that_cannot_be_had_is_an_error_at_construction():
    space = gymnasium.spaces.MultiBinary(2**41)
    with pytest.raises(SafeVecError, match="not enough shared memory"):
        SafeVectorEnv([functools.partial(Scripted, observation_space=space)], observation_mode=(space, space))


@pytest.mark.linux
def test_buffers_larger_than_dev_shm_and_the_temporary_folder_work(tmp_path, either_system):
    mount = ["unshare", "-m", *(["-r"] if os.getuid() else []), "sh", "-c"]
    if subprocess.run([*mount, "mount -t tmpfs tmpfs /dev/shm"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = write_script(
        tmp_path,
        """
        import os, numpy as np
        from gymnasium import spaces
        from safevec import SafeVectorEnv
        from tests.envs import Scripted

        def make():
            frame = np.full(20_000_000, 7, np.uint8)
            return Scripted(lambda _: (frame, 0, True, False, {}), lambda: (frame, {}), spaces.MultiBinary(len(frame)))

        with SafeVectorEnv([make] * 2, autoreset_mode="SameStep") as envs:
            envs.reset()
            observations, *_, info = envs.step([0, 0])
            print(observations.min(), info["final_obs"][1].min(), os.listdir("/dev/shm"))
        """,
    )
    command = f"mount -t tmpfs -o size=64m tmpfs /dev/shm && {sys.executable} {script}"
    done = subprocess.run(
        [*mount, command], env=environ(TMPDIR="/dev/shm"), capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "7 7 []\n" if either_system == "linux" else "not enough shared memory" in done.stderr


def test_a_flood_on_a_stderr_that_nobody_reads_blocks_nothing(tmp_path, either_system):
    source = """
        import logging, os
        from safevec import SafeVectorEnv
        from tests.envs import Scripted

        def flood(action):
            for _ in range(200):
                os.write(2, b"x" * 50_000)
            os.write(2, b"the end")
            os.abort()

        logging.disable()
        with SafeVectorEnv([lambda: Scripted(flood)]) as envs:
            envs.reset()
            envs.step([0])
            print(len(envs.crashes[0].stderr), envs.crashes[0].stderr[-7:], flush=True)
    """
    with started_script(tmp_path, source) as trainer:
        assert trainer.stdout.readline() == "4096 the end\n"
        assert trainer.wait(60) == 0
