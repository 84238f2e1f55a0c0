"""A new environment loses nothing that its predecessor wrote or said."""

import dbm.dumb
import functools
import gc
import gzip
import os
import shelve
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor, load_results

from safevec import EpisodePool, SafeSubprocVecEnv, SafeVectorEnv, env_context
from safevec._inheritance.rerun import copies
from tests.envs import Counter, Echo, Fault, LeavesArchivesOpen
from tests.processes import kill_and_wait, wait_until
from tests.support import long, run_script, write_modules


@pytest.mark.parametrize(
    "trigger",
    [{"episode_trigger": lambda episode: True}, {"step_trigger": lambda step: step % 3 == 0, "video_length": 2}],
    ids=["episode", "step"],
)
def test_recording_wrappers_go_on_counting(tmp_path, trigger):
    pytest.importorskip("moviepy")

    def make():
        video = gymnasium.wrappers.RecordVideo(Counter(length=5), str(tmp_path), disable_logger=True, **trigger)
        return gymnasium.wrappers.RecordEpisodeStatistics(video)

    def videos():
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    with SafeSubprocVecEnv([make], spares=0) as venv:
        venv.reset()
        [venv.step(np.zeros(1, int)) for _ in range(9)]
        before = videos()
        kill_and_wait(venv.pids[0])
        [venv.step(np.zeros(1, int)) for _ in range(6)]
        assert venv.get_attr("episode_count") == [2]
    assert before and before.items() < videos().items()


def test_a_copy_is_kept_of_what_a_later_life_truncates(tmp_path):
    (tmp_path / "from an earlier run").write_text("old")
    os.utime(tmp_path / "from an earlier run", (0, 0))

    def make():
        life = env_context().restarts
        for _ in range(2):
            (tmp_path / "log").write_text(f"life {life}")
            (tmp_path / "draft").write_text(f"life {life}")
            os.replace(tmp_path / "draft", tmp_path / "state")
        (tmp_path / "empty").write_text("")
        with open(tmp_path / "appended", "a") as file, open(os.devnull, "w"), open(tmp_path / "large", "w") as large:
            file.write(str(life))
            large.truncate(copies.LARGEST_COPY + 1)
        life and (tmp_path / "from an earlier run").write_text("")
        return Monitor(Echo(1), str(tmp_path / "0"))

    with (
        SafeSubprocVecEnv([make], spares=0) as venv,
        pytest.warns(UserWarning, match="large, and no copy is kept") as caught,
    ):
        venv.reset()
        [venv.step(np.array([action])) for action in (1, Echo.CRASH, 1, Echo.CRASH)]
    kept = {path.name: path.read_text() for path in tmp_path.glob("*.before-restart-*")}
    assert kept == {f"{name}.before-restart-{life + 1}": f"life {life}" for name in ("log", "state") for life in (0, 1)}
    assert len(caught) == 1 and len(load_results(str(tmp_path))) == 2 and (tmp_path / "appended").read_text() == "012"


@pytest.mark.parametrize("deleted", ["file", "folder"])
def test_a_later_life_that_deletes_this_runs_output_is_warned_of(tmp_path, deleted):
    folder = tmp_path / "frames"
    folder.mkdir()
    (folder / "log").write_text("from an earlier run")

    def make():
        if deleted == "file":
            os.remove(folder / "log")
        else:
            shutil.rmtree(folder)
            folder.mkdir()
        (folder / "log").write_text("rows")
        return Echo(1)

    with SafeSubprocVecEnv([make], spares=0) as venv:
        venv.reset()
        with pytest.warns(UserWarning, match="a restarted environment deletes .*frames"):
            venv.step(np.array([Echo.CRASH]))


def test_a_later_life_may_delete_its_own_files_and_rewrite_a_scene_with_no_warning(tmp_path, recwarn):
    def make():
        (tmp_path / "scene").write_text("the same")
        (tmp_path / "scratch").write_text("its own")
        os.remove(tmp_path / "scratch")
        os.chdir(tmp_path)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "results").write_text("its own")
        return Echo(1)

    with SafeSubprocVecEnv([make], spares=0) as venv:
        venv.reset()
        (tmp_path / "results").write_text("the trainer's")
        venv.step(np.array([Echo.CRASH]))
    assert {path.name for path in tmp_path.iterdir()} == {"scene", "results"}
    assert not [each for each in recwarn if "deletes" in str(each.message)]


def test_a_later_life_may_save_a_shelf_with_no_warning(tmp_path, recwarn):
    def make():
        for episode in "01":
            with shelve.Shelf(dbm.dumb.open(str(tmp_path / "shelf"))) as shelf:
                shelf[episode] = 1
        return Echo(1)

    with SafeSubprocVecEnv([make], spares=0) as venv:
        venv.reset()
        venv.step(np.array([Echo.CRASH]))
    assert not [each for each in recwarn if "a restarted environment" in str(each.message)]


def test_a_monitor_with_a_new_file_in_each_life_has_that_files_clock(tmp_path):
    def make():
        began = time.time()
        monitor = Monitor(Echo(1), str(tmp_path / str(os.getpid())))
        monitor.factory_began = began
        return monitor

    with SafeSubprocVecEnv([make], spares=0) as venv:
        venv.reset()
        venv.step(np.array([Echo.CRASH]))
        assert venv.get_attr("t_start") >= venv.get_attr("factory_began")


def assert_archives_are_whole(folder):
    assert {gzip.decompress(path.read_bytes()) for path in folder.glob("*.gz")} == {b"kept"}
    assert {zipfile.Path(path, "frame").read_text() for path in folder.glob("*.zip")} == {"kept"}


@pytest.mark.parametrize("options", [{}, {"on_crash": "resume"}, {"start_concurrency": 1}, {"recycle_after": 1}])
def test_archives_that_an_environment_leaves_open_are_finished_at_its_close(tmp_path, options):
    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(LeavesArchivesOpen(tmp_path))

    with SafeVectorEnv([make], spares=0, **options) as envs:
        envs.reset(seed=0)
        for _ in range(4):
            envs.step([0])
    assert_archives_are_whole(tmp_path)


def test_archives_that_packed_environments_leave_open_are_finished_at_their_close(tmp_path):
    def make():
        folder = tmp_path / str(env_context().index)
        folder.mkdir()
        return LeavesArchivesOpen(folder)

    with SafeVectorEnv([make] * 2, n_workers=1, spares=0) as envs:
        envs.reset(seed=0)
        envs.step([0, 0])
    assert_archives_are_whole(tmp_path / "0")
    assert_archives_are_whole(tmp_path / "1")


def test_archives_that_a_pools_environment_leaves_open_are_finished_at_its_close(tmp_path):
    with EpisodePool(functools.partial(LeavesArchivesOpen, tmp_path), lambda _: 0, n_workers=1) as pool:
        pool.collect(1, seed=0)
    assert_archives_are_whole(tmp_path)


def test_a_recycle_warns_once_of_each_method_that_it_does_not_repeat():
    class Levels(Counter):
        def next_level(self):
            self.level += 1

    with SafeVectorEnv(
        [functools.partial(Levels, length=1)], recycle_after=1, replay_methods=["run"], spares=0
    ) as envs:
        envs.reset()
        envs.call("set_level", 5), envs.call("next_level"), envs.call("run", int), envs.call("options"), envs.render()
        with pytest.warns(UserWarning, match="recycled") as caught:
            [envs.step([0]) for _ in range(4)]
    assert [str(each.message).partition("replay_methods=")[2] for each in caught] == [
        "['next_level'].",
        "['set_level'].",
    ]


def test_the_last_words_reach_the_terminal_and_the_report(tmp_path, either_system):
    source = """
        import ctypes, os, sys, logging, safevec
        from tests.envs import Scripted

        def die(action):
            print("level", 41)
            if sys.platform == "linux" and "SAFEVEC_PORTABLE" not in os.environ:
                ctypes.CDLL(None).puts(b"native")
            print("level 42", end="")
            print("unfinished", end="", file=sys.stderr)
            os.abort()

        logging.disable()
        with safevec.SafeVectorEnv([lambda: Scripted(die)], spares=0, crash_log="log") as envs:
            envs.reset(), envs.step([0])
        (report,) = envs.crashes
        assert (report.stdout.replace("\\r", ""), report.stderr) == ("level 41\\nlevel 42", "unfinished")
        assert "level 42" in str(report)
    """
    done = run_script(tmp_path, source)
    assert done.stdout == f"level 41\n{'native' + chr(10) if either_system == 'linux' else ''}level 42"
    assert done.stderr == "unfinished" and "level 42" in (tmp_path / "log").read_text()


@pytest.mark.posix
@pytest.mark.parametrize("closed", [(0,), (1,), (0, 1, 2)])
def test_closed_standard_streams_harm_nothing(tmp_path, either_system, closed):
    source = """
        import contextlib, os, safevec
        from tests.envs import Echo

        class Chatty(Echo):
            def step(self, action):
                print("x" * 500), [os.write(fd, b"x" * 5000) for fd in (1, 2)]
                return super().step(action)

        with open("mine", "w") as mine, safevec.SafeVectorEnv([Chatty], spares=0) as envs:
            envs.reset()
            assert [envs.step([action])[1][0] for action in (5, Echo.CRASH, 0, 6)] == [5, 0, 0, 6]
    """
    run_script(tmp_path, source, preexec_fn=lambda: list(map(os.close, closed)))
    assert "xxx" not in (tmp_path / "mine").read_text()


@pytest.mark.posix  # Windows refuses to delete it
def test_a_restart_works_after_the_working_directory_was_deleted(tmp_path, monkeypatch, either_system):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    with SafeVectorEnv([Echo], spares=0) as envs:
        envs.reset()
        (tmp_path / "gone").rmdir()
        envs.step([Echo.CRASH])
        assert envs.call("run", Path.cwd) == (tmp_path / "gone",) and len(envs.crashes) == 1


@pytest.mark.long
def test_start_concurrency_covers_the_first_reset_and_render(tmp_path):
    class Lazy(Counter):
        def visit(self, place):
            if place in ("reset", "render") and place not in self.visits:
                (tmp_path / "driver").mkdir()
                sum(range(2_000_000))
                (tmp_path / "driver").rmdir()
            super().visit(place)

    with SafeVectorEnv([functools.partial(Lazy, Fault("abort", "render"))] * 3, start_concurrency=1, spares=0) as envs:
        envs.reset()
        assert len(envs.render()) == 3 and len(envs.crashes) == 1
        assert envs.get_attr("unwrapped")[0].reset()[1] == {"resets": 2}


@pytest.mark.parametrize(
    "write",
    [
        long("import torch; torch.save(torch.full([1], life), 'output.pt')"),
        pytest.param(
            "import cv2; cv2.imwrite('output.png', np.full((8, 8), 99 * life, np.uint8))", marks=pytest.mark.simulators
        ),
        pytest.param(
            "import cv2; cv2.VideoWriter('output.avi', cv2.VideoWriter.fourcc(*'MJPG'), 9 + life, (8, 8)).release()",
            marks=pytest.mark.simulators,
        ),
        pytest.param(
            "import h5py; h5py.File('output.h5', 'w').create_dataset('life', data=life).file.close()",
            marks=pytest.mark.simulators,
        ),
        pytest.param(
            "import imageio; imageio.mimsave('output.mp4', [np.full((16, 16, 3), 99 * life, np.uint8)])",
            marks=pytest.mark.linux,
        ),
    ],
)
def test_a_copy_is_kept_of_what_a_native_writer_overwrites_at_a_restart(tmp_path, write):
    source = f"""
        import pathlib, shutil, numpy as np, safevec
        from tests.envs import Echo
        from tests.processes import kill_and_wait

        def make():
            life = safevec.env_context().restarts
            {write}
            return Echo()

        with safevec.SafeVectorEnv([make], spares=0) as envs:
            shutil.copy(*pathlib.Path().glob("output.*"), "first")
            kill_and_wait(envs.pids[0])
            envs.reset()
    """
    run_script(tmp_path, source)
    [copy] = tmp_path.glob("output.*.before-restart-1")
    assert copy.read_bytes() == (tmp_path / "first").read_bytes() != copy.with_suffix("").read_bytes()


@pytest.mark.simulators
@pytest.mark.parametrize("setting", ["", "sys.setrecursionlimit(2000)"], ids=["no rerun", "rerun"])
def test_a_copy_is_kept_though_a_module_has_imported_the_native_writer_by_name(tmp_path, setting):
    camera = """
        import numpy as np, safevec
        from cv2 import imwrite
        from tests.envs import Echo

        def make():
            imwrite("output.png", np.full((8, 8), 99 * safevec.env_context().restarts, np.uint8))
            return Echo()
    """
    write_modules(tmp_path, camera=camera)
    source = f"""
        import shutil, sys, camera, safevec
        from tests.processes import kill_and_wait
        {setting}

        if __name__ == "__main__":
            with safevec.SafeVectorEnv([camera.make]) as envs:
                shutil.copy("output.png", "first")
                kill_and_wait(envs.pids[0])
                envs.reset()
    """
    run_script(tmp_path, source)
    assert (tmp_path / "output.png.before-restart-1").read_bytes() == (tmp_path / "first").read_bytes()


def test_a_copy_is_kept_of_what_a_later_life_changes_in_place(tmp_path):
    class Updating(Echo):
        def __init__(self):
            super().__init__()
            is_first = env_context().restarts == 0
            self.scores = np.memmap(tmp_path / "scores", np.uint8, "w+" if is_first else "r+", shape=1)
            self.unchanged = np.memmap(tmp_path / "unchanged", np.uint8, "w+" if is_first else "r+", shape=1)

        def step(self, action):
            self.scores[0] = action
            return super().step(action)

    with SafeSubprocVecEnv([Updating], spares=0) as venv:
        venv.reset()
        venv.step(np.array([5]))
        kill_and_wait(venv.pids[0])
        venv.reset()
        venv.step(np.array([6]))
    files = {path.name: list(path.read_bytes()) for path in tmp_path.iterdir()}
    assert files == {"scores": [6], "scores.before-restart-1": [5], "unchanged": [0]}


def test_a_pools_environment_is_freed_without_the_cycle_collector(tmp_path):
    """The collector finalises in any order, and so may close a file before the archive around it is finished."""

    class Noting(Counter):
        is_collecting = False

        def close(self):
            gc.callbacks.append(lambda phase, _: setattr(Noting, "is_collecting", phase == "start"))

        def __del__(self):
            (tmp_path / "by the collector").write_text(str(self.is_collecting))

    with EpisodePool(functools.partial(Noting, length=2), lambda _: 0, n_workers=1) as pool:
        pool.collect(1, seed=0)
    assert (tmp_path / "by the collector").read_text() == "False"


def test_a_copy_is_kept_of_a_file_that_is_truncated_as_it_is_opened_to_append(tmp_path):
    def make():
        fd = os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        os.write(fd, f"life {env_context().restarts}".encode())
        os.close(fd)
        return Echo()

    with SafeSubprocVecEnv([make], spares=0) as venv:
        kill_and_wait(venv.pids[0])
        venv.reset()
    assert (tmp_path / "log.before-restart-1").read_text() == "life 0"


def test_a_file_that_is_touched_before_it_is_overwritten_is_kept_too(tmp_path):
    path = tmp_path / "log"

    def touch_until_its_time_is_new(began):
        path.touch()
        return path.stat().st_mtime > began + 0.1

    def factory():
        wait_until(functools.partial(touch_until_its_time_is_new, time.time()))
        path.write_text(f"life {env_context().restarts}")
        return Echo()

    with SafeVectorEnv([factory], spares=0) as envs:
        kill_and_wait(envs.pids[0])
        envs.reset()
    assert (tmp_path / "log.before-restart-1").read_text() == "life 0"
