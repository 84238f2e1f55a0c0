"""Random calls, kills, time-outs and interrupts, against a plain model of what each row must show."""

import copy
import functools
import multiprocessing
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

from safevec import SafeVectorEnv
from tests.envs import Echo
from tests.processes import kill_and_wait
from tests.support import long
from tests.sweep import alarms_raise, interrupted

MARKER = "safevec.crash"
COUNT, LENGTH, CRASH_REWARD = 4, 4, -9.0


@dataclass
class Result:
    observation: list
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    marked: bool = False
    final: list | None = None


@dataclass
class Env:
    index: int
    life: int = 0
    steps: int = 0
    level: int = 0
    last: Result | None = None
    owed: Result | None = None  # the step that will show a crash
    unshown: bool = False  # ``last`` shows a crash, and nobody has seen it

    def observe(self, action):
        return [self.index, self.life, self.steps, action, self.level]

    def reset(self):
        self.steps, self.owed, self.unshown = 0, None, False
        self.last = Result(self.observe(0))

    @property
    def done(self):
        return self.last.terminated or self.last.truncated


@dataclass
class Model:
    mode: str
    groups: list
    envs: list = field(default_factory=lambda: [Env(index) for index in range(COUNT)])
    crashes: int = 0

    def die(self, group, ended=None):
        self.crashes += 1
        for env in map(self.envs.__getitem__, group):
            env.life += 1
            env.owed = (ended or {}).get(env.index) or Result(env.last.observation, CRASH_REWARD, False, True)
            env.owed.marked = True
            if self.mode == "NextStep" and env.done:
                env.owed = None

    def step(self, actions):
        """False if an environment raised."""
        return all([self.step_group(group, actions) for group in self.groups])  # noqa: C419

    def step_group(self, group, actions):
        before, ended, fine = copy.deepcopy(self.envs), {}, True
        for env in [self.envs[index] for index in group if not self.envs[index].unshown]:
            action = actions[env.index]
            if self.mode == "NextStep" and env.done:
                env.reset()
                continue
            if env.owed is None and action in (Echo.CRASH, Echo.HANG):
                self.envs = before
                self.die(group, ended)
                return self.step_group(group, actions) and fine
            if env.owed is None and action == Echo.BUG:
                fine = False
                continue
            env.steps += 1
            result = env.owed or Result(env.observe(action), action, env.steps == LENGTH)
            env.last, env.owed = result, None
            if self.mode == "SameStep" and env.done:
                ended[env.index] = copy.copy(result)
                env.reset()
                result.final, result.observation = result.observation, env.last.observation
            env.last, env.unshown = result, result.marked
        return fine

    def show(self):
        for env in self.envs:
            env.unshown = False
        return [env.last for env in self.envs]


def as_results(returned):
    observations, rewards, terminated, truncated, info = returned
    finals = [final if final is None else final.tolist() for final in info.get("final_obs", [None] * COUNT)]
    columns = observations, rewards, terminated, truncated, info.get(MARKER, np.zeros(COUNT, bool))
    return list(map(Result, *(column.tolist() for column in columns), finals))


class Game:
    """An interrupted call may or may not have been asked, so there are several models until results tell them apart."""

    def __init__(self, envs, mode, groups, gate, luck):
        self.envs, self.models, self.gate, self.luck = envs, [Model(mode, groups)], gate, luck
        self.reset()

    def actions(self, special=None):
        actions = [self.luck.randrange(1, 10**6) for _ in range(COUNT)]
        if special is not None:
            actions[self.luck.randrange(COUNT)] = special
        return actions

    def step(self, special=None, actions=None):
        actions = actions or self.actions(special)
        try:
            results = as_results(self.envs.step(self.luck.choice([np.array, np.int32, list])(actions)))
        except KeyError:
            results = None
        expected = [model.show() if model.step(actions) else None for model in self.models]
        assert results in expected
        self.models = [model for model, own in zip(self.models, expected, strict=True) if own == results]
        if self.models[0].mode == "Disabled" and (done := [env.done for env in self.models[0].envs]).count(True):
            self.reset(done)

    def reset(self, mask=None):
        observations, _ = self.envs.reset(options=mask and {"reset_mask": np.array(mask)})
        for model in self.models:
            for env in model.envs:
                if mask is None or mask[env.index]:
                    env.reset()
        self.models = [
            model for model in self.models if [env.last.observation for env in model.envs] == observations.tolist()
        ]
        assert self.models

    def set_level(self):
        levels = self.actions()
        self.envs.set_attr("level", levels)
        assert list(self.envs.get_attr("level")) == levels
        for model in self.models:
            for env, level in zip(model.envs, levels, strict=True):
                env.level = level

    def kill(self):
        self.set_level()  # which comes after any step that was abandoned
        group = self.luck.choice(self.models[0].groups)
        kill_and_wait(self.envs.pids[group[0]])
        for model in self.models:
            model.die(group)

    def time_out(self):
        self.step()
        actions = self.actions(Echo.WAIT)
        self.gate.unlink(missing_ok=True)
        self.envs.step_async(np.array(actions))
        try:
            self.envs.step_wait(0.005)
            shown = True  # that environment only reset, or showed a crash
        except multiprocessing.TimeoutError:
            shown = False
        self.gate.touch()
        for model in self.models:
            model.step(actions)
            shown and model.show()

    def interrupt(self, special=None):
        self.step()
        actions = self.actions(special)
        hit = interrupted(lambda: self.envs.step(np.array(actions)), self.luck.randrange(1, 60))
        unasked = copy.deepcopy(self.models) if hit else []
        for model in self.models:
            model.step(actions)
            hit or model.show()
        self.models += unasked
        self.step()


@pytest.mark.parametrize(
    ("mode", "n_workers", "seed"),
    [
        ("NextStep", 2, 0),
        long("NextStep", 4, 1),
        ("SameStep", 2, 2),
        long("SameStep", 4, 3),
        long("Disabled", 2, 4),
    ],
)
def test_every_row_is_what_the_model_says(mode, n_workers, seed, tmp_path):
    play(mode, n_workers, seed, tmp_path)


def play(mode, n_workers, seed, tmp_path, **options):
    luck, gate = random.Random(seed), tmp_path / "gate"
    options |= {"crash_reward": CRASH_REWARD, "max_consecutive_restarts": 99, "step_timeout": 2, "spares": 0}
    with (
        SafeVectorEnv(
            [functools.partial(Echo, LENGTH, gate)] * COUNT, autoreset_mode=mode, n_workers=n_workers, **options
        ) as envs,
        alarms_raise(),
    ):
        game = Game(envs, mode, np.arange(COUNT).reshape(n_workers, -1).tolist(), gate, luck)
        moves = [
            *[game.step] * 150,
            *[game.interrupt] * 60,
            *[game.reset, game.set_level, game.time_out, lambda: game.step(Echo.BUG)] * 15,
            *[lambda: game.reset([index == luck.randrange(COUNT) or not index for index in range(COUNT)])] * 15,
            *[game.kill, lambda: game.step(Echo.CRASH), *[lambda: game.interrupt(Echo.CRASH)] * 2] * 3,
            *[lambda: game.step(Echo.HANG)] * (seed % 2),
        ]
        luck.shuffle(moves)
        for move in moves:
            move()
        game.set_level()
        assert len(envs.crashes) in {model.crashes for model in game.models} and len(envs.crashes) >= 5
