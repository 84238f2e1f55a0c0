"""The script reaches the workers however it was started: by a sweep's process, by ``runpy`` or by a profiler."""

import pytest

from tests.support import run_python, write_modules

TRAIN = """
import multiprocessing, os, threading
import gymnasium, safevec, simlib
from tests.envs import Echo
from tests.processes import kill_and_wait

simlib.GRAVITY = 1.6

class Mine(Echo):
    def gravity(self):
        return simlib.GRAVITY, LEVEL

gymnasium.register("Mine-v0", {entry_point}, disable_env_checker=True)
LEVEL = 0

def trial(level):
    global LEVEL
    LEVEL = level
    with safevec.SafeVectorEnv([{factory}], spares=0, rerun_main={rerun_main!r}) as envs:
        for _ in range(2):
            print(*envs.call("gravity")[0])
            kill_and_wait(envs.pids[0])
        envs.reset()

if __name__ == "__main__":
    {main_block}
"""
IN_A_CHILD = "child = multiprocessing.get_context({!r}).Process(target=trial, args=[3]); child.start(); child.join()"
SPAWNED = IN_A_CHILD.format("spawn")
BY_ID = "lambda: gymnasium.make('Mine-v0')"


def run_trial(folder, *command, **settings):
    usual = {"main_block": "trial(3)", "factory": "Mine", "entry_point": "Mine", "rerun_main": "auto"}
    write_modules(folder, simlib="GRAVITY = 9.8", train=TRAIN.format(**{**usual, **settings}))
    return run_python(folder, *command)


@pytest.mark.parametrize(
    "settings",
    [
        {"main_block": SPAWNED},
        {"main_block": f"simlib.FOR_THE_PARENT = 1; {SPAWNED}"},
        {"main_block": SPAWNED, "rerun_main": True},
        {"main_block": SPAWNED, "factory": BY_ID},
        pytest.param({"main_block": IN_A_CHILD.format("forkserver")}, marks=pytest.mark.posix),
        pytest.param({"main_block": IN_A_CHILD.format("fork")}, marks=pytest.mark.posix),
    ],
    ids=["spawn", "with a setting of the parent's", "run whole", "registered", "forkserver", "fork"],
)
def test_a_trainer_in_a_child_process_gives_its_workers_the_script(tmp_path, settings):
    done = run_trial(tmp_path, "train.py", **settings)
    assert done.stdout.splitlines() == ["1.6 3"] * 2
    assert "UserWarning" not in done.stderr


def test_a_spawned_trainers_change_that_a_rerun_misses_gets_a_warning(tmp_path):
    done = run_trial(tmp_path, "train.py", main_block=SPAWNED, factory=BY_ID, entry_point="'__main__:Mine'")
    assert done.stdout.splitlines() == ["1.6 0"] * 2
    assert "`__main__.LEVEL` is 3 here, and 0 there" in done.stderr


@pytest.mark.parametrize(
    "start",
    [
        "runpy.run_path('train.py', run_name='__main__')",
        "runpy.run_module('train', run_name='__main__', alter_sys=True)",
        "runpy.run_module('train', run_name='__main__')",
    ],
)
def test_the_script_that_a_launcher_starts_is_the_one_that_runs_again(tmp_path, start):
    write_modules(tmp_path, launcher=f"import runpy\nif __name__ == '__main__':\n    {start}")
    done = run_trial(tmp_path, "launcher.py")
    assert done.stdout.splitlines() == ["1.6 3"] * 2
    assert "UserWarning" not in done.stderr


def test_a_script_is_found_after_it_has_left_the_directory_of_its_relative_path(tmp_path):
    main_block = "os.mkdir('out'); os.chdir('out'); trial(3)"
    done = run_trial(tmp_path, "-m", "cProfile", "-o", "profile", "train.py", main_block=main_block)
    assert done.stdout.splitlines() == ["1.6 3"] * 2


def test_a_script_is_found_by_a_thread_that_outlives_its_top_level(tmp_path):
    main_block = "threading.Thread(target=lambda: (threading.main_thread().join(), trial(3))).start()"
    assert run_trial(tmp_path, "train.py", main_block=main_block).stdout.splitlines() == ["1.6 3"] * 2


def test_a_launchers_own_patch_gets_a_warning(tmp_path):
    launcher = """
        import runpy
        from gymnasium.wrappers import TimeLimit
        TimeLimit.patience = 5
        runpy.run_path("train.py", run_name="__main__")
    """
    write_modules(tmp_path, launcher=launcher)
    assert "TimeLimit.patience` is 5 here" in run_trial(tmp_path, "launcher.py").stderr


def test_a_patch_under_a_profiler_gets_no_false_warning(tmp_path):
    train = """
        import safevec
        from tests.envs import Echo

        real_step = Echo.step
        Echo.step = lambda self, action: real_step(self, action)
        if __name__ == "__main__":
            safevec.SafeVectorEnv([Echo], spares=0).close()
    """
    write_modules(tmp_path, train=train)
    assert run_python(tmp_path, "-m", "cProfile", "-o", "profile", "train.py").stderr == ""


@pytest.mark.linux
def test_every_x_option_of_the_interpreter_reaches_the_workers(tmp_path):
    source = """
        import sys, safevec
        from tests.envs import Echo

        with safevec.SafeVectorEnv([Echo], spares=0) as envs:
            print(*envs.call("run", lambda: (sys.get_int_max_str_digits(), sys._xoptions["headless"])))
    """
    write_modules(tmp_path, train=source)
    done = run_python(tmp_path, "-X", "int_max_str_digits=0", "-X", "headless", "train.py")
    assert done.stdout == "(0, True)\n"
