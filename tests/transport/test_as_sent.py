"""Infos and actions arrive as they do with the stock classes, whichever way they travel."""

import collections
import dataclasses
import enum
import os
import threading
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from safevec import SafeSubprocVecEnv, SafeVectorEnv
from tests.envs import Echo, Scripted
from tests.processes import kill_and_wait
from tests.support import assert_same

TEXTS = ["walking", "", "ünï ✓", "ends in zero\0", "x" * 128, "x" * 129, "é" * 65, "\ud800", np.str_("numpy's")]
INFOS = [
    *({"phase": text, "x": 1.0, "deep": {"phase": text}} for text in TEXTS),
    {"phase": None},
    {"x": 1.0, "_x": 2},
    collections.OrderedDict(x=2.0),
    {},
]


def telling():
    def step(action):
        return np.zeros(2, np.float32), 0.0, False, False, INFOS[action].copy()

    return Scripted(step, action_space=spaces.Discrete(len(INFOS)))


@pytest.mark.long
def test_infos_with_strings_odd_keys_and_odd_types():
    stock = SyncVectorEnv([telling] * 2)
    with SafeVectorEnv([telling] * 2, n_workers=1) as envs, SafeSubprocVecEnv([telling] * 2, n_workers=1) as venv:
        for each in (stock, envs, venv):
            each.reset()
        for pair in np.ndindex(len(INFOS), len(INFOS)):
            assert_same(envs.step(np.array(pair))[4], stock.step(np.array(pair))[4])
            for info, number in zip(venv.step(np.array(pair))[3], pair, strict=True):
                assert info.pop("TimeLimit.truncated") is False
                assert_same(info, INFOS[number])


@pytest.mark.parametrize(
    ("space", "batches"),
    [
        (spaces.Discrete(3), [[1, 2], (True, False), [1, 2.0], [2**70, 1], [np.int8(1), np.int8(2)], [0.5, -0.0]]),
        (spaces.Box(0, 9, (2,)), [[[1.0, 2.0], [3.0, 4.5]], [[1, 2.0], [3, 4]], [(1, 2), (3, 4)], [[1, 2], [3, 4]]]),
    ],
)
def test_lists_of_actions_arrive_as_the_objects_that_were_sent_also_in_a_replay(space, batches):
    class Keeps(Scripted):
        def step(self, action):
            self.actions = [*getattr(self, "actions", []), action]
            return np.zeros(2, np.float32), 0.0, False, False, {}

    def factory():
        return Keeps(reset=lambda: (np.zeros(2, np.float32), {}), action_space=space)

    with SafeVectorEnv([factory] * 2, n_workers=1, on_crash="resume", spares=0) as envs:
        envs.reset()
        for batch in batches:
            envs.step(batch)
        expected = tuple(map(list, zip(*batches, strict=True)))
        assert_same(envs.get_attr("actions"), expected)
        kill_and_wait(envs.pids[0])
        assert_same(envs.get_attr("actions"), expected)


def test_a_crash_step_repeats_no_outcome_of_an_earlier_episode():
    def step(action):
        if action:
            os._exit(1)
        return np.zeros(2, np.float32), 0.0, True, False, {"won": True, "score": {"goals": 3, "time": 1.5, "by": "me"}}

    with SafeSubprocVecEnv([lambda: Scripted(step)], spares=0) as venv:
        venv.reset()
        venv.step([0])
        (info,) = venv.step([1])[3]
    assert (info["won"], info["score"]["goals"], info["score"]["by"]) == (False, 0, "")
    assert np.isnan(info["score"]["time"])


@pytest.mark.long
def test_records_in_a_crash_steps_info_keep_their_fields_with_neutral_values():
    Score = collections.namedtuple("Score", "won goals")
    Ending = enum.IntEnum("Ending", "WON LOST")

    @dataclasses.dataclass(frozen=True)
    class Summary:
        won: bool
        laps: list

    def step(action):
        import torch

        if action:
            os._exit(1)
        info = {"score": Score(True, 3), "summary": Summary(True, [1]), "plain": types.SimpleNamespace(won=True)}
        return np.zeros(2, np.float32), 0.0, True, False, {**info, "ending": Ending.WON, "hits": torch.tensor([1, 2])}

    with SafeSubprocVecEnv([lambda: Scripted(step)], spares=0) as venv:
        venv.reset()
        venv.step([0])
        (info,) = venv.step([1])[3]
    assert info["score"]._asdict() == {"won": False, "goals": 0}
    assert info["summary"] == Summary(False, [])
    assert info["plain"].won is False
    assert info["hits"].tolist() == [0, 0]
    assert info["ending"] is None


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_crash_in_a_later_episodes_first_step_repeats_the_info_of_its_reset(mode):
    class Masked(gymnasium.Wrapper):
        __module__ = "__main__"  # Or else the worker would import this module, and torch.

        def reset(self, **settings):
            return self.env.reset(**settings)[0], {"action_mask": np.array([0, 1]), "level": 3}

    def step(action):
        if action:
            os._exit(1)
        return np.zeros(2, np.float32), 0.0, True, False, {"action_mask": np.array([1, 0]), "won": True}

    with SafeVectorEnv([lambda: Masked(Scripted(step))], autoreset_mode=mode, spares=0) as envs:
        envs.reset()
        for _ in range(2):
            envs.step([0])
        info = envs.step([1])[4]
    info = info.get("final_info", info)
    assert info["action_mask"].tolist() == [[0, 1]]
    assert info["level"].tolist() == [3]
    assert info["won"].tolist() == [False]


def test_dicts_in_a_crash_steps_info_keep_their_types():
    class Result(dict):
        __module__ = "__main__"  # Or else the worker would import this module, and torch.

        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    def step(action):
        if action == 2:
            os._exit(1)
        info = {"events": collections.Counter(["move"]), "paths": collections.defaultdict(list)}
        if action == 0:
            info["result"] = Result(won=True)
        return np.zeros(2, np.float32), 0.0, action == 0, False, info

    with SafeSubprocVecEnv([lambda: Scripted(step)], spares=0) as venv:
        venv.reset()
        venv.step([0])
        venv.step([1])
        (info,) = venv.step([2])[3]
    assert info["events"]["move"] == 1
    assert info["events"]["collision"] == 0
    assert info["paths"]["unknown"] == []
    assert info["result"]["won"] is False
    assert info["result"].won is False


@pytest.mark.linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_large_observation_never_changes_when_another_thread_forks():
    def fork():
        while not is_over.is_set():
            child = os.fork()
            if not child:
                os._exit(0)
            os.waitpid(child, 0)

    is_over = threading.Event()
    thread = threading.Thread(target=fork)
    with SafeVectorEnv([lambda: Echo(size=100_000)]) as envs:
        envs.reset()
        thread.start()
        try:
            kept = collections.deque(maxlen=3)
            for number in range(300):
                kept.append((number, envs.step([number])[0]))
                assert all((observation[0, 3::5] == action).all() for action, observation in kept)
        finally:
            is_over.set()
            thread.join()
