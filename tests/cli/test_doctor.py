import sys

import pytest

from safevec._cli.native import runtimes_clash
from safevec._cli.system_probes import bad_mixes
from tests.cli.support import findings, safevec
from tests.support import WINDOWS, write_script

INTEL_OPENMP = f"{sys.prefix}/openmp/lib/libiomp5.so"


def statuses(found):
    return {check: finding["status"] for check, finding in found.items()}


@pytest.mark.long
def test_this_installation_is_healthy(tmp_path):
    found = findings(tmp_path)
    assert found.keys() >= {"versions", "torch on CUDA", "off-screen GL", "cores", "memory", *["files"] * (not WINDOWS)}
    assert found["torch on the CPU"]["status"] == "ok" and "openblas" in found["OpenMP and BLAS"]["detail"]


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ({"numpy": "2.1.0", "torch": "2.2.2+cpu"}, ["broken"]),
        ({"numpy": "1.26.4", "torch": "2.2.2"}, []),
        ({"numpy": "2.1.0"}, []),
        ({"gym": "0.21.0"}, ["warning"]),
        ({"opencv-python": "4", "opencv-python-headless": "4"}, ["warning"]),
    ],
)
def test_known_bad_mixes(installed, expected):
    assert [finding.status for finding in bad_mixes(installed, [], conda=False)] == expected


@pytest.mark.parametrize(
    ("names", "clash"),
    [
        ("libgomp.so.1 libgomp-a34b.so.1", False),
        ("libiomp5md.dll libiompstubs5md.dll VCOMP140.DLL", False),
        ("libiomp5md.dll libiomp5md.dll", True),
        ("libiomp5.dylib libomp.dylib", True),
    ],
)
def test_which_openmp_runtimes_clash(names, clash):
    assert runtimes_clash(names.split()) == clash


@pytest.mark.long
def test_a_healthy_environment_gets_a_clean_table(tmp_path):
    text = safevec(tmp_path, "doctor", "CartPole-v1").stdout
    assert text.count(" ok ") == 11 and "(400, 600, 3)" in text


@pytest.mark.long
def test_an_environment_that_cannot_render_frames_is_not_called_broken(tmp_path):
    assert findings(tmp_path, "tests.envs:Goal")["render"]["status"] == "skipped"


def test_the_doctor_outlives_and_names_each_ailment(tmp_path):
    write_script(
        tmp_path,
        """
        import socket, zlib, numpy as np
        from tests.envs import Fault, WithSimulator

        class Sick(WithSimulator):
            hoard = []

            def __init__(self):
                self.server = socket.socket()
                self.server.bind(("127.0.0.1", 20000 + zlib.crc32(__file__.encode()) % 10000))
                super().__init__(Fault("segfault", "render", envs=(0,), words="[bold]cannot open display"))

            def observe(self):
                self.hoard.append(b"x" * 5000)
                return np.random.rand(4) + np.nan

        print("a banner")
        """,
        "sick.py",
    )
    found = findings(tmp_path, "sick.py:Sick", expect=1)
    assert statuses(found) == {
        **dict.fromkeys(["build", "reset", "step", "close"], "ok"),
        # On Windows an orphan has no keeper, so the simulator's id is taken for state that could not be carried.
        "resume": "warning" if sys.platform == "win32" else "ok",
        **dict.fromkeys(["observations", "render", "two copies at once"], "broken"),
        **dict.fromkeys(["leftover processes", "the same seed twice", "memory growth"], "warning"),
    }
    assert found["render"]["detail"] == "killed by SIGSEGV" and "MUJOCO_GL" in found["render"]["fix"]
    assert "in render" in found["render"]["evidence"] and "env_context().port" in found["two copies at once"]["fix"]


@pytest.mark.long
def test_a_hang_is_timed_out_with_its_stack(tmp_path):
    write_script(
        tmp_path, "from tests.envs import *\nmake = lambda: Counter(Fault('hang', 'step', envs=(0,)))", "mine.py"
    )
    found = findings(tmp_path, "--timeout", "4", "mine:make", expect=1)
    assert found["step"]["detail"] == "hung for 4 s" and "hang_holding_the_gil" in found["step"]["evidence"]


def examine(tmp_path, source, *arguments, expect=1):
    return findings(tmp_path, "--script", write_script(tmp_path, source), *arguments, expect=expect)


def test_a_healthy_script_gets_its_arguments(tmp_path):
    source = "import sys; print('hello'); assert sys.argv[1:] == ['--json', 'x']"
    assert statuses(examine(tmp_path, source, "--json", "x", expect=0)) == {"script": "ok"}


def test_a_segfault_in_backward_is_the_learners(tmp_path):
    found = examine(
        tmp_path,
        """
        import faulthandler, torch

        weight = torch.ones(3, requires_grad=True)
        weight.register_hook(lambda gradient: faulthandler._sigsegv())
        weight.sum().backward()
        """,
    )
    assert found["script"]["detail"] == "killed by SIGSEGV"
    assert WINDOWS or "libtorch_cpu" in found["native libraries"]["detail"]
    assert all(part in found["where"]["detail"] for part in ("the learner, not", "train.py, line 5", "during backward"))


@pytest.mark.parametrize(
    ("cls", "check", "expected"),
    [
        ("gymnasium.vector.SyncVectorEnv", "where", "an environment that lives in the learner's process"),
        ("gymnasium.vector.AsyncVectorEnv", "worker", "worker process died, not the learner: Segmentation fault"),
        ("safevec.SafeVectorEnv", "environments", "environment 0 crashed during step: SIGSEGV"),
    ],
)
def test_a_segfault_in_an_environment_is_not_the_learners(tmp_path, cls, check, expected):
    source = f"""
        import gymnasium, safevec
        from tests.envs import Counter, Fault

        if __name__ == "__main__":
            envs = {cls}([lambda: Counter(Fault("segfault", "step", envs=(0,)))])
            envs.reset()
            envs.step([0])
    """
    assert expected in examine(tmp_path, source, expect=int("Safe" not in cls))[check]["detail"]


def test_a_queue_pool_is_pointed_to_the_episode_pool(tmp_path):
    source = "import faulthandler, multiprocessing\nqueue = multiprocessing.SimpleQueue()\nfaulthandler._sigsegv()"
    assert "EpisodePool" in examine(tmp_path, source)["likely cause"]["fix"]


@pytest.mark.simulators
def test_a_real_clash_of_two_openmp_runtimes(tmp_path):
    found = examine(
        tmp_path,
        f"""
        import ctypes, shutil

        # Two packages that each bundle the runtime, as numpy and torch do under conda.
        for name in ("libiomp5.so", "libomp.so"):
            ctypes.CDLL(shutil.copy({INTEL_OPENMP!r}, "./" + name)).omp_get_max_threads()
        """,
    )
    assert found["script"]["detail"] == "killed by SIGABRT" and "train.py, line 6" in found["where"]["detail"]
    cause = found["likely cause"]["detail"]
    assert cause.startswith("two OpenMP runtimes") and "libiomp5.so" in cause and "libomp.so" in cause
