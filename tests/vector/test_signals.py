"""After a handler's exception at any point of any call, the next call works and answers its own arguments."""

import functools
import gc
import itertools
import os
import re
import signal
import sys

import numpy as np
import pytest
import torch
from gymnasium.error import NoAsyncCallError

from safevec import EpisodePool, SafeSubprocVecEnv, SafeVecError, SafeVectorEnv
from tests.envs import Echo, Scripted
from tests.processes import alive, kill_and_wait
from tests.support import SHARED
from tests.sweep import Tripwire, alarms_raise, interrupted, sweep

MARKER = "safevec.crash"
numbers = itertools.count(1)


def step(envs, form=np.array):
    action = next(numbers)
    result = envs.step(form([action] * envs.num_envs))
    assert result[1].tolist() == [action] * envs.num_envs and set(result[0][:, 3].tolist()) <= {action, 0}
    return result


def reset(envs):
    echo = next(numbers)
    if isinstance(envs, SafeVectorEnv):
        observations = envs.reset(seed=echo, options={"echo": echo})[0]
    else:
        envs.set_options({"echo": echo})
        observations = envs.reset()
    assert observations[:, 2:4].tolist() == [[0, echo]] * envs.num_envs


def call(envs):
    value = next(numbers)
    method = envs.call if isinstance(envs, SafeVectorEnv) else envs.env_method
    assert list(method("echo", (value, "text"))) == [(value, "text")] * envs.num_envs


def set_and_get(envs):
    level = next(numbers)
    envs.set_attr("level", level)
    assert list(envs.get_attr("level")) == [level] * envs.num_envs


def check_everything(envs):
    assert len(set(step(envs)[0][:, 2].tolist())) == 1  # all have taken the same steps
    assert len(set(envs.get_attr("level"))) == 1
    call(envs), step(envs)
    assert not envs.crashes


@pytest.fixture(
    scope="module",
    params=[SafeSubprocVecEnv, functools.partial(SafeVectorEnv, autoreset_mode="SameStep")],
    ids=["sb3", "gymnasium"],
)
def shared_envs(request):
    """Three-step episodes, so that the sweeps also cross their ends."""
    with request.param([functools.partial(Echo, 3)] * 4, n_workers=2, env_vars=SHARED) as envs:
        envs.reset()
        yield envs


@pytest.mark.parametrize(
    "operation",
    [step, functools.partial(step, form=list), functools.partial(step, form=torch.tensor), reset, call, set_and_get],
    ids=["step", "step with a list", "step with a tensor", "reset", "call", "set_attr"],
)
def test_a_call(shared_envs, operation):
    sweep(lambda: operation(shared_envs), lambda hit: check_everything(shared_envs))


@pytest.mark.long
def test_ctrl_c_twice_in_a_row(shared_envs):
    sweep(
        lambda: step(shared_envs),
        lambda hit: check_everything(shared_envs),
        lambda: interrupted(lambda: step(shared_envs), 22),
        number=signal.SIGINT,
    )


def test_a_step_async_that_returned_is_pending_and_its_wait_can_be_repeated(shared_envs):
    sent = []

    def begin():
        sent.append(next(numbers))
        shared_envs.step_async(np.full(4, sent[-1]))
        with pytest.raises(Exception, match=r"pending call|in flight"):
            step(shared_envs)

    def finish(hit):
        assert not hit or shared_envs.step_wait()[1].tolist() == [sent[-1]] * 4

    sweep(shared_envs.step_wait, finish, begin)


def test_a_step_async_that_did_not_return_is_not_pending(shared_envs):
    sweep(
        lambda: shared_envs.step_async(np.zeros(4, int)),
        lambda hit: check_everything(shared_envs) if hit else shared_envs.step_wait(),
    )


def test_without_linux_features(monkeypatch):
    monkeypatch.setenv("SAFEVEC_PORTABLE", "1")
    with SafeSubprocVecEnv([Echo] * 2) as venv:
        venv.reset()
        sweep(lambda: step(venv), lambda hit: check_everything(venv))


def test_large_observations_that_are_kept_never_change():
    kept = []
    with SafeSubprocVecEnv([functools.partial(Echo, size=20_000)] * 2, n_workers=1) as venv:
        venv.reset()

        def check(hit):
            kept[:] = [*kept[-1:], step(venv)[:2]]
            assert all((observations[:, 3::5] == rewards[0]).all() for observations, rewards in kept)

        sweep(lambda: step(venv), check)


def test_first_ready_batches():
    with SafeVectorEnv([Echo] * 4, n_workers=2, batch_size=2) as envs:

        def turns():
            echo = next(numbers)
            envs.async_reset(options={"echo": echo})
            expected = np.full(4, echo)
            for _ in range(3):
                observations, *_, info = envs.recv()
                ids = info["env_id"]
                assert observations[:, [0, 3]].tolist() == np.transpose([ids, expected[ids]]).tolist()
                expected[ids] = next(numbers)
                envs.send(expected[ids], ids)

        sweep(turns, lambda hit: turns())
        assert not envs.crashes


def test_a_pool():
    with EpisodePool(functools.partial(Echo, 2), lambda observation: 1, n_workers=2) as pool:

        def work():
            tasks = [next(numbers) for _ in range(3)]
            assert pool.map(lambda env, policy, task: task, tasks) == tasks
            assert [episode.seed for episode in pool.collect(2, seed=tasks[0])] == [tasks[0], tasks[0] + 1]

        sweep(work, lambda hit: work())
        assert not pool.crashes


def test_in_a_restart_no_crash_is_lost_or_invented(caplog):
    options = {"max_consecutive_restarts": 999, "spares": 0}
    with SafeVectorEnv([Echo] * 2, **options) as envs:
        envs.reset()
        shown, kills = [], []

        def take_a_step():
            result = envs.step(np.array([5, 5]))
            assert result[1][0] == 5
            shown.extend(result[4].get(MARKER, np.zeros(2)).nonzero()[0].tolist())

        def kill():
            kills.append(envs.pids[1])
            kill_and_wait(kills[-1])

        def check(hit):
            take_a_step(), take_a_step(), step(envs)
            assert shown == [1] * len(kills) and [report.pid for report in envs.crashes] == kills

        sweep(take_a_step, check, kill, stride=7)
    assert caplog.text.count("crashed during") == len(kills)


@pytest.mark.long
def test_in_a_recycle():
    with SafeSubprocVecEnv([functools.partial(Echo, 1)], recycle_after=1, spares=0) as venv:
        venv.reset()
        sweep(lambda: step(venv), lambda hit: step(venv), stride=11)
        assert not venv.crashes


@pytest.mark.long
def test_in_a_pools_restart():
    def dies_once(env, policy, task):
        env.here.restarts % 2 or env.step(Echo.CRASH)
        return task

    with EpisodePool(Echo, None, n_workers=1, spares=0, max_consecutive_restarts=999) as pool:

        def work():
            task = next(numbers)
            assert pool.map(dies_once, [task]) == [task]

        def check(hit):
            work()
            assert len(pool.crashes) == pool.restarts[0]
            kill_and_wait(pool.pids[0])

        sweep(work, check, stride=19)


@pytest.mark.long
def test_in_the_start_and_in_close_nothing_is_left():
    made = []

    def check(hit):
        while made:
            pids = [pid for pid in made[-1].pids if pid]
            made.pop().close()
            assert not any(map(alive, pids))
        gc.collect()

    sweep(lambda: made.append(SafeVectorEnv([Echo])), check, stride=41)
    sweep(lambda: made[-1].close(), check, lambda: made.append(SafeVectorEnv([Echo])), stride=5)


def test_giving_up_is_not_lost():
    for point in range(10, 100, 22):
        envs = SafeVectorEnv([Echo], max_consecutive_restarts=0)
        envs.reset()
        with alarms_raise(), pytest.raises(Exception, match=r"giving up|after a call to `close"):
            interrupted(functools.partial(envs.step, np.array([Echo.CRASH])), point)
            envs.step(np.array([Echo.CRASH]))
        envs.close()
        assert len(envs.crashes) == 1


@pytest.mark.posix
def test_a_handler_that_uses_the_environments_never_causes_a_wrong_result(shared_envs):
    """It may read in the middle of a step. A call that it gets in the way of says so."""
    for outer, inner in [(step, call), (step, step), (call, functools.partial(call))]:
        refused = 0
        before = signal.signal(
            signal.SIGUSR1, lambda *_, inner=inner: (inner is call or is_idle(shared_envs)) and inner(shared_envs)
        )
        try:
            for point in itertools.count(1):
                wire = Tripwire(point, signal.SIGUSR1)
                sys.setprofile(wire.profile)
                try:
                    outer(shared_envs)
                except (SafeVecError, NoAsyncCallError) as error:
                    assert re.search("in the middle of this call|no step to wait|without any prior", str(error))
                    refused += 1
                finally:
                    sys.setprofile(None)
                check_everything(shared_envs)
                if wire.left > 0:
                    break
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert bool(refused) == (inner is not call)


def is_idle(envs):
    return not envs.waiting if isinstance(envs, SafeSubprocVecEnv) else envs._state.value == "default"


@pytest.mark.parametrize(
    "make", [lambda: SafeSubprocVecEnv([Echo]), lambda: SafeVectorEnv([Echo]), lambda: EpisodePool(Scripted, None, 1)]
)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix
def test_a_fork_is_refused_and_disturbs_nothing(make):
    with make() as envs:
        is_pool = isinstance(envs, EpisodePool)
        uses = (
            [lambda: envs.collect(1, horizon=2)]
            if is_pool
            else [functools.partial(use, envs) for use in (reset, step, call)]
        )
        [use() for use in uses]
        is_pool or envs.step_async(np.array([7]))
        if (child := os.fork()) == 0:
            refusals = 0
            for use in [*uses, *([] if is_pool else [envs.step_wait])]:
                try:
                    use()
                except SafeVecError as error:
                    refusals += "fork" in str(error)
                except BaseException:
                    os._exit(99)
            envs.close()
            os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (1 if is_pool else 4)
        assert is_pool or envs.step_wait()[1].tolist() == [7]
        [use() for use in uses]
        assert not envs.crashes
