import contextlib
import functools
import mmap
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest

from safevec import CrashLoopError, SafeSubprocVecEnv, SafeVectorEnv, env_context
from safevec._system.process.tree import running
from tests.envs import EVERY, Counter, Fault, Scripted, strike, wait_for_file
from tests.processes import alive, kill_and_wait, wait_until

MARKER = "safevec.crash"


def make(*faults, count=2, length=5, cls=SafeSubprocVecEnv, **options):
    return cls([functools.partial(Counter, *faults, length=length)] * count, **{"spares": 0, **options})


def step(venv, times=1):
    return [venv.step(np.zeros(venv.num_envs, int)) for _ in range(times)][-1]


def test_the_same_crashes_give_the_same_seeds_and_seed_the_global_generators():
    def history(seed):
        with make(Fault("abort", "step", lives=(0, 1))) as venv:
            venv.seed(seed)
            venv.reset()
            observations = step(venv, 3)[0]
            draws = venv.env_method("run", lambda: (np.random.rand(), random.random(), env_context().seed), indices=1)
            return [report.new_seeds for report in venv.crashes], observations.tolist(), draws

    state = np.random.get_state()[1].copy()
    first = history(3)
    assert first == history(3) != history(4)
    assert first[0][0] != first[0][1] and first[2][0][2] == first[0][1][0]
    assert (np.random.get_state()[1] == state).all()


def test_restart_seed_chooses_the_seed():
    with make(Fault("abort", "step"), restart_seed=lambda index, restarts: 10 * index + restarts) as venv:
        venv.reset()
        step(venv)
        assert venv.get_attr("seeds", 1) == [[11]]


def test_a_death_before_a_reset_does_not_cost_the_users_seed():
    with make() as venv:
        kill_and_wait(venv.pids[1])
        venv.seed(5)
        venv.reset()
        assert venv.get_attr("seeds") == [[5], [6]]
        assert MARKER not in step(venv)[3][1]


def test_workers_that_crash_together_recover_side_by_side(tmp_path):
    def meeting():
        here = env_context()
        if here.restarts:
            (tmp_path / str(here.index)).touch()
            wait_for_file(tmp_path / str(1 - here.index))
        return Counter(Fault("segfault", "step", envs=(0, 1)))

    with SafeSubprocVecEnv([meeting] * 2, max_consecutive_restarts=1) as venv:
        venv.reset()
        assert step(venv)[2].all()


def test_start_concurrency_lets_one_build_at_a_time(tmp_path):
    def alone():
        (tmp_path / "building").mkdir()
        env = gymnasium.make("CartPole-v1")
        [env.reset() for _ in range(2000)]
        (tmp_path / "building").rmdir()
        return env

    with SafeVectorEnv([alone] * 4, start_concurrency=1) as envs:
        assert len(set(envs.pids)) == 4


def test_a_crash_loop_ends_in_an_error_with_the_report_and_leaves_nothing():
    venv = make(Fault("segfault", "step", lives=EVERY), max_consecutive_restarts=2)
    venv.reset()
    neighbour = venv.pids[0]
    with pytest.raises(
        CrashLoopError, match=r"(?s)3 crashes in a row.*environment 1 crashed during step: SIGSEGV"
    ) as caught:
        step(venv, 3)
    assert pickle.loads(pickle.dumps(caught.value)).report == venv.crashes[-1]
    assert len(venv.crashes) == 3 and not alive(neighbour)
    with pytest.raises(RuntimeError, match="closed by a CrashLoopError"):
        step(venv)


def test_no_restarts_means_explain_and_stop():
    with pytest.raises(CrashLoopError, match="one crash") as caught:
        make(Fault("abort", "build"), max_consecutive_restarts=0)
    assert caught.value.report.cause == "SIGABRT"


@pytest.mark.parametrize(("length", "at"), [(2, 3), (10**9, 10_002)], ids=["an episode", "10,000 steps"])
def test_a_calm_stretch_clears_the_count(length, at):
    with make(Fault("abort", "step", at, (0,), EVERY), count=1, length=length, max_consecutive_restarts=1) as venv:
        venv.reset()
        step(venv, 2 * at)
        assert venv.restarts == [2]


def test_the_count_of_a_packed_worker_is_the_culprits_own():
    faults = [Fault("abort", "step", envs=(env,), lives=(env,)) for env in range(3)]
    with make(*faults, count=3, n_workers=1, max_consecutive_restarts=1) as venv:
        venv.reset()
        step(venv, 3)
        assert [report.env for report in venv.crashes] == [0, 1, 2]


@pytest.mark.long
def test_a_factory_that_worked_before_is_tried_again_through_an_outage():
    with make(Fault("abort", "step"), Fault("bug", "build", lives=(1, 2))) as venv:
        venv.reset()
        assert step(venv)[3][1][MARKER]
        assert [report.cause for report in venv.crashes] == ["SIGABRT", "KeyError: 'missing'", "KeyError: 'missing'"]


def raising(module, name, text, base=Exception):
    def step(action):
        raise type(name, (base,), {"__module__": module})(text)

    return lambda: Scripted(step)


@pytest.mark.parametrize(
    ("factory", "restart_on", "is_crash"),
    [
        (raising("mine", "Gone", "", TimeoutError), (), True),
        (raising("mine", "Gone", "", EOFError), (), True),
        (raising("grpc", "RpcError", ""), (), True),
        (raising("pybullet", "error", "Not connected to physics server."), (), True),
        (raising("pybullet", "error", "getLinkState failed."), (), False),
        (raising("mine", "Odd", "failed", OSError), (), False),
        (raising("mine", "Odd", "", OSError), OSError, True),
        (raising("mine", "Odd", "", OSError), [KeyError, OSError], True),
        (raising("mine", "Odd", "diverged"), lambda error: "diverged" in str(error), True),
        (raising("mine", "Odd", "typo"), lambda error: "diverged" in str(error), False),
    ],
)
def test_which_exceptions_are_crashes(factory, restart_on, is_crash):
    with SafeVectorEnv([factory], restart_on=restart_on, spares=0) as envs:
        envs.reset()
        with contextlib.nullcontext() if is_crash else pytest.raises(Exception, match=r"failed|typo"):
            envs.step([0])
        assert len(envs.crashes) == is_crash


def test_attributes_and_chosen_methods_are_replayed_and_the_rest_is_listed():
    with make(Fault("abort", "step"), replay_methods=["set_level"]) as venv:
        venv.reset()
        venv.set_attr("colour", "red")
        venv.set_attr("colour", "blue", indices=1)
        venv.env_method("set_wrapper_attr", "length", 9)
        venv.env_method("set_wrapper_attr", name="size", value=4)
        venv.env_method("set_level", 1)
        venv.env_method("set_level", level=2)
        venv.env_method("run", int)
        venv.env_method("render")
        venv.env_method("set_wrapper_attr", "next_level", lambda: None)
        venv.env_method("next_level")
        step(venv)
        assert [venv.get_attr(name, 1)[0] for name in ("colour", "length", "size", "level")] == ["blue", 9, 4, 2]
        assert venv.crashes[0].not_replayed == ("next_level", "run")


def test_a_method_that_returns_what_it_has_updated_is_listed_and_a_getter_is_not():
    class Curriculum(Counter):
        stage = 0

        def __init__(self):
            super().__init__()
            self.config = {"level": 0}
            self.stages = [5, 6]

        def harder(self):
            self.config["level"] += 1
            return self.config["level"]

        def next_stage(self):
            stage = self.stages.pop(0)
            return stage

        def summary(self):
            found = {"stages": []}
            found["level"] = self.config["level"]
            found["stages"].append(self.stage)
            return found

        def advance(self):
            self.stage += 1
            return self.stage

        def masks(self):
            self.latest_masks = [True]
            return self.latest_masks

    with SafeSubprocVecEnv([Curriculum], spares=0) as venv:
        assert venv.env_method("advance") == [1]
        assert venv.env_method("harder") == [1]
        assert venv.env_method("next_stage") == [5]
        assert venv.env_method("masks") == [[True]]
        assert venv.env_method("summary") == [{"stages": [1], "level": 1}]
        kill_and_wait(venv.pids[0])
        venv.reset()
        assert venv.crashes[0].not_replayed == ("advance", "harder", "next_stage")


def test_normalising_statistics_survive():
    def normalised():
        wrappers = gymnasium.wrappers
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(Counter(Fault("abort", "step", 12, (0,)))))

    with SafeSubprocVecEnv([normalised]) as venv:
        venv.reset()
        step(venv, 10)
        (saved,) = venv.get_attr("return_rms")
        step(venv, 2)
        (restored,), (observations,) = venv.get_attr("return_rms"), venv.get_attr("obs_rms")
        assert venv.restarts == [1] and (restored.var, round(restored.count)) == (saved.var, 10)
        assert round(observations.count) == 13


def test_rendering_is_turned_off_after_two_crashes_in_a_row():
    fault = Fault("segfault", "render", lives=EVERY)
    with make(fault) as venv, make(fault, cls=SafeVectorEnv) as envs:
        venv.reset(), envs.reset()
        with pytest.warns(UserWarning, match="environment 1 crashed in render twice") as caught:
            images = [venv.get_images(), venv.get_images()][-1]
        assert len(caught) == 1 and len(venv.crashes) == 2
        assert images[1].shape == images[0].shape and (images[0].max(), images[1].max()) == (200, 0)
        with pytest.warns(UserWarning, match="turned off"):
            assert envs.render()[1] is None


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_recycling_gives_each_episode_a_fresh_process_and_is_no_crash(mode):
    with make(count=1, length=2, cls=SafeVectorEnv, autoreset_mode=mode, recycle_after=1, seed=0) as envs:
        envs.reset()
        envs.set_attr("level", 4)
        pids, seeds = [], []
        for _ in range(3):
            assert not step(envs)[2][0]
            pids += envs.pids
            seeds += envs.get_attr("seeds")[0]
            observations, rewards, terminated, truncated, info = step(envs)
            assert (rewards[0], terminated[0], truncated[0]) == (1, True, False) and MARKER not in str(info)
            assert info.get("final_obs", observations)[0][2] == 2
            if mode != "SameStep":
                envs.reset() if mode == "Disabled" else step(envs)
        assert len(set(pids)) == len(set(seeds)) == len(seeds) == 3
        assert (envs.crashes, envs.restarts, envs.get_attr("level")) == ([], [0], (4,))


def test_recycling_a_packed_worker_truncates_neighbours_at_their_real_step():
    factories = [functools.partial(Counter, length=length) for length in (100, 1)]
    with SafeSubprocVecEnv(factories, n_workers=1, recycle_after=1, spares=0) as venv:
        venv.reset()
        observations, rewards, dones, infos = step(venv, 2)
        assert rewards.tolist() == [1, 1] and dones.all() and observations[:, 2].tolist() == [0, 0]
        assert [info["TimeLimit.truncated"] for info in infos] == [True, False]
        assert infos[0]["terminal_observation"][2] == 2 and MARKER not in infos[0]


def test_max_memory_counts_children():
    def leaky():
        def leak(action):
            if action:
                code = "import sys; hoard = b'x' * 300_000_000; print(); sys.stdin.read()"
                env.child = subprocess.Popen(
                    [sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
                )
                env.child.stdout.readline()
            return np.zeros(2), 0, True, False, {}

        env = Scripted(leak)
        return env

    with SafeSubprocVecEnv([leaky], max_memory=250 * 2**20) as venv:
        venv.reset()
        first = venv.pids
        step(venv, 3)
        assert venv.pids == first
        venv.step(np.array([1]))
        wait_until(lambda: step(venv) and venv.pids != first)
        assert venv.crashes == []


def workers_under(venv):
    if sys.platform != "linux":  # where there is no keeper in between
        return {child.pid for child in psutil.Process().children() if running(child)} - set(venv.pids)
    keepers = [child for child in psutil.Process().children() if child.name() == "safevec-keeper"]
    return {worker.pid for keeper in keepers for worker in keeper.children()} - set(venv.pids)


def test_a_spare_appears_after_the_first_crash_and_has_not_run_the_factory(tmp_path):
    def counted():
        (tmp_path / str(os.getpid())).touch()
        return Counter(length=1)

    with SafeSubprocVecEnv([counted], max_consecutive_restarts=9) as venv:
        venv.reset()
        assert not workers_under(venv)
        kill_and_wait(venv.pids[0])
        (spare,) = wait_until(lambda: step(venv) and workers_under(venv))
        assert not (tmp_path / str(spare)).exists()
        kill_and_wait(venv.pids[0])
        step(venv)
        assert venv.pids == [spare]
        (doomed,) = wait_until(lambda: step(venv) and workers_under(venv))
        kill_and_wait(doomed)
        wait_until(lambda: step(venv) and workers_under(venv) - {doomed})
        assert len(venv.crashes) == 2


def test_a_spare_serves_only_a_worker_with_the_same_variables():
    with make(spares=1, env_vars=lambda index: {"GPU": index}) as venv:
        spares = wait_until(lambda: workers_under(venv))
        kill_and_wait(venv.pids[1])
        assert venv.env_method("run", lambda: os.environ["GPU"]) == ["0", "1"]
        assert spares.isdisjoint(venv.pids)


def test_a_busy_learner_is_not_a_hang():
    with make(step_timeout=0.5) as venv:
        venv.reset()
        venv.step_async(np.zeros(2, int))
        with make(Fault("hang", "reset"), step_timeout=0.6) as elsewhere:
            elsewhere.reset()  # takes longer than the first one's time-out
        venv.step_wait()
        assert not venv.crashes


def test_the_time_out_is_for_each_environment_of_a_packed_worker():
    slow = functools.partial(Scripted, lambda _: (time.sleep(0.3), (np.zeros(2), 0, False, False, {}))[1])
    with SafeVectorEnv([slow] * 6, n_workers=1, step_timeout=1.2) as envs:
        envs.reset()
        assert not step(envs)[3].any()


@pytest.mark.posix
def test_a_stopped_worker_is_a_hang(either_system):
    with make(step_timeout=1) as venv:
        venv.reset()
        os.kill(venv.pids[1], signal.SIGSTOP)
        assert step(venv)[2].tolist() == [False, True]


@pytest.mark.posix
def test_a_frame_that_was_half_written_is_never_shown():
    space = gymnasium.spaces.Dict({key: gymnasium.spaces.Box(0, 9, (1000,), np.uint8) for key in "ab"})

    class Lazy(dict):
        """Dies when the second leaf is copied, after the first has been written."""

        def __missing__(self, key):
            region = mmap.mmap(-1, 4096, prot=0 if key == "b" else mmap.PROT_READ)
            return np.frombuffer(region, np.uint8, 1000)

    def frames():
        fives = {key: np.full(1000, 5, np.uint8) for key in "ab"}
        return Scripted(lambda torn: (Lazy() if torn else fives, 0, False, False, {}), None, space)

    with SafeSubprocVecEnv([frames]) as venv:
        venv.reset()
        step(venv, 2)
        last = venv.step(np.array([1]))[3][0]["terminal_observation"]
        assert venv.crashes[0].cause == "SIGSEGV" and (last["a"] == 5).all() and (last["b"] == 5).all()


def test_recovery_works_without_linux_features(monkeypatch):
    monkeypatch.setenv("SAFEVEC_PORTABLE", "1")
    with SafeSubprocVecEnv([lambda: Scripted(lambda action: strike("segfault"))]) as venv:
        venv.reset()
        assert step(venv)[3][0][MARKER]
        assert "in strike" in venv.crashes[0].stack and venv.crashes[0].stderr == "last words\n"


def test_a_call_between_episodes_shapes_the_new_environments_first_episode():
    def levelled():
        env = Counter(length=1)
        return gymnasium.wrappers.TransformObservation(env, lambda observation: observation + env.level, None)

    with SafeVectorEnv([levelled]) as envs:
        envs.reset()
        step(envs)
        kill_and_wait(envs.pids[0])
        envs.call("set_level", 100)
        assert step(envs)[0][0, :3].tolist() == [100, 101, 100]


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_a_finished_episode_can_be_read_until_its_reset_though_it_is_due_for_recycling(mode):
    with make(count=1, length=2, cls=SafeVectorEnv, autoreset_mode=mode, recycle_after=1) as envs:
        envs.reset()
        step(envs, 2)
        assert envs.get_attr("steps") == (2,)


def test_recycling_never_pays_the_crash_reward():
    factories = [functools.partial(Counter, length=length) for length in (1, 100)]
    with SafeVectorEnv(factories, n_workers=1, recycle_after=1, crash_reward=-99, batch_size=1) as envs:
        envs.async_reset()
        envs.recv(), envs.recv()
        for env in (0, 0, 0, 1):
            envs.send([0], [env])
            _, rewards, _, truncated, _ = envs.recv()
        assert (rewards[0], truncated[0], envs.crashes) == (0, True, [])


def test_statistics_that_were_set_do_not_overwrite_newer_ones():
    with SafeVectorEnv([lambda: gymnasium.wrappers.NormalizeObservation(Counter())]) as envs:
        envs.reset()
        envs.set_attr("obs_rms", envs.get_attr("obs_rms"))
        step(envs, 5)
        kill_and_wait(envs.pids[0])
        assert round(envs.get_attr("obs_rms")[0].count) == 7  # six, and the new environment's reset


def test_a_last_step_that_an_exception_swallowed_is_not_shown_at_the_next_crash():
    faults = Fault("abort", "reset", 2), Fault("bug", "reset", lives=(1,)), Fault("abort", "step", 3, lives=(1,))
    with make(*faults, cls=SafeVectorEnv, autoreset_mode="SameStep") as envs:
        envs.reset()
        with pytest.raises(KeyError):
            step(envs, 5)
        _, _, terminated, truncated, info = step(envs, 4)
        assert (terminated[1], truncated[1], info["final_obs"][1][:3].tolist()) == (False, True, [1, 1, 2])


def test_a_crash_just_after_a_reset_has_its_info_and_the_keys_of_the_step_before_it():
    with make(Fault("abort", "step", 3)) as venv:
        venv.reset(), step(venv, 2), venv.reset()
        info = step(venv)[3][1]
        assert (info["steps"], info["is_success"], info["resets"]) == (0, False, 2)


def test_a_worker_that_dies_in_its_turn_frees_it():
    with make(Fault("abort", "step", envs=(0, 1)), count=3, cls=SafeVectorEnv, max_concurrency=1) as envs:
        envs.reset()
        assert step(envs)[3].tolist() == [True, True, False]


def test_a_real_last_step_survives_a_crash_of_the_successors_neighbour():
    faults = Fault("abort", "reset", 2), Fault("abort", "reset", envs=(0,), lives=(1,))
    factories = [functools.partial(Counter, *faults, length=length) for length in (9, 2)]
    with SafeVectorEnv(factories, autoreset_mode="SameStep", n_workers=1, spares=0, crash_reward=-1) as envs:
        envs.reset()
        _, rewards, terminated, truncated, info = step(envs, 2)
        assert (rewards.tolist(), terminated.tolist(), truncated.tolist()) == ([-1, 1], [False, True], [True, False])
        assert info["final_obs"][1][2] == 2 and info[MARKER].all() and len(envs.crashes) == 2


def test_an_abandoned_method_that_hangs_is_not_tried_again():
    with make(Fault("hang", "call", lives=EVERY), cls=SafeVectorEnv, step_timeout=1) as envs:
        envs.reset()
        envs.call_async("set_level", 1)
        with pytest.raises(multiprocessing.TimeoutError):
            envs.call_wait(0.01)
        assert step(envs)[3].tolist() == [False, True] and len(envs.crashes) == 1


def test_options_of_an_earlier_reset_that_a_new_environment_lacks_get_a_warning():
    with SafeVectorEnv([Counter], spares=0) as envs:
        envs.reset(options={"level": 5})
        kill_and_wait(envs.pids[0])
        with pytest.warns(match="does not get the options of its earlier resets"):
            envs.step([0])
