"""Environments for the tests. Only numpy and Gymnasium are imported, so that workers start fast."""

import copy
import ctypes
import faulthandler
import gzip
import os
import signal
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass

import gymnasium
import numpy as np
from gymnasium import spaces

from safevec import env_context


def hang_holding_the_gil():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        ctypes.PyDLL("kernel32").Sleep(-1) if sys.platform == "win32" else ctypes.PyDLL(None).pause()


def lose_the_simulator():
    raise ConnectionResetError("the simulator went away")


STRIKES = {
    "segfault": faulthandler._sigsegv,
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), 9),  # on Windows, that is its exit code
    "os_exit": lambda: os._exit(3),
    "sys_exit": lambda: sys.exit(4),
    "hang": hang_holding_the_gil,
    "lost": lose_the_simulator,
    "bug": lambda: {}["missing"],
}


def strike(kind, words="last words"):
    os.write(2, f"{words}\n".encode())
    STRIKES[kind]()


def strike_once(kind, flag):
    try:
        os.close(os.open(flag, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return
    strike(kind)


def wait_for_file(path, seconds=60):
    deadline = time.monotonic() + seconds
    while not os.path.exists(path):
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.005)


@dataclass(frozen=True)
class Fault:
    """Strikes at the ``at``-th time that an environment reaches ``place``, in the given lives."""

    kind: str
    place: str
    at: int = 1
    envs: tuple = (1,)
    lives: tuple = (0,)
    words: str = "last words"


EVERY = tuple(range(1000))


class Counter(gymnasium.Env):
    """Observes (index, restarts, step, a random number). It reuses one array, as many simulators do."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, *faults, length=5):
        self.here, self.faults, self.length = env_context(), faults, length
        self.visits, self.seeds, self.actions, self.level = {}, [], [], 0
        self.observation = np.zeros(4)
        for fault in faults:
            if fault.place == "idle":
                signal.signal(signal.SIGUSR2, lambda *_, kind=fault.kind: strike(kind))
        self.visit("build")

    def visit(self, place):
        count = self.visits[place] = self.visits.get(place, 0) + 1
        for fault in self.faults:
            mine = self.here.index in fault.envs and self.here.restarts in fault.lives
            if mine and (fault.place, fault.at) == (place, count):
                strike(fault.kind, fault.words)

    def observe(self):
        self.observation[:] = self.here.index, self.here.restarts, self.steps, self.np_random.random()
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.visit("reset")
        self.seeds.append(seed)
        self.steps, self.options = 0, options
        return self.observe(), {"resets": len(self.seeds)}

    def step(self, action):
        self.visit("step")
        self.actions.append(action)
        self.steps += 1
        done = self.steps == self.length
        return self.observe(), 1.0, done, False, {"steps": self.steps, "is_success": True}

    def render(self):
        self.visit("render")
        return np.full((16, 32, 3), 200, np.uint8)

    def set_level(self, level):
        self.visit("call")
        self.level = level
        return level

    def run(self, function):
        return function()

    def close(self):
        self.visit("close")


class Sampler(gymnasium.Env):
    """Random observations, rewards and endings. Its info holds the action as it arrived."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(spaces.Discrete(2) if action_space is None else action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {"luck": self.np_random.random()}

    def step(self, action):
        reward, ending = self.np_random.random(2)
        info = {"action": (action,)} if reward < 0.7 else {}
        return self.observation_space.sample(), float(np.float32(reward)), ending < 0.15, 0.1 < ending < 0.25, info


class Scripted(gymnasium.Env):
    """Returns whatever its functions do."""

    def __init__(self, step=None, reset=None, observation_space=None, action_space=None, close=None):
        self.observation_space = observation_space or spaces.Box(0, 255, (2,), np.float32)
        self.action_space = action_space or spaces.Discrete(2)
        self.on_step, self.on_reset, self.on_close = step, reset, close

    def reset(self, *, seed=None, options=None):
        return self.on_reset() if self.on_reset else (self.observation_space.sample(), {})

    def step(self, action):
        return self.on_step(action) if self.on_step else (self.observation_space.sample(), 0.0, False, False, {})

    def close(self):
        if self.on_close:
            self.on_close()


class Gated(Counter):
    """An action of 1 waits until a file exists."""

    def __init__(self, gate, *faults, length=1000):
        super().__init__(*faults, length=length)
        self.gate = gate

    def step(self, action):
        if action == 1:
            wait_for_file(self.gate)
        return super().step(action)


class WithSimulator(Counter):
    """Starts a stubborn process, in a session of its own, through a parent that then exits."""

    def __init__(self, *faults, clean_environ=False):
        code = "trap '' TERM; setsid sleep 600 >/dev/null 2>&1 & echo $!"
        environ = {"PATH": os.environ["PATH"]} if clean_environ else None
        command = ["sh", "-c", code]
        if sys.platform == "win32":
            child = "[sys.executable, '-S', '-c', 'import time; time.sleep(600)'], stdout=s.DEVNULL, creationflags=8"
            command = [sys.executable, "-S", "-c", f"import subprocess as s, sys; print(s.Popen({child}).pid)"]
        self.simulator = int(subprocess.check_output(command, env=environ))
        super().__init__(*faults)


class Crashing(gymnasium.Wrapper):
    """Segfaults at one step of its first lives."""

    def __init__(self, env, at, lives=2):
        super().__init__(env)
        here = env_context()
        self.left = at + here.index if here.restarts < lives else -1

    def step(self, action):
        self.left -= 1
        if self.left == 0:
            strike("segfault")
        return self.env.step(action)


class Goal(gymnasium.Env):
    """Walk along a line to a goal."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-9, 9, (1,), np.float32) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + action, self.steps + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return self.observe(), reward, False, self.steps == 6, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired).sum(-1) > 0.2).astype(np.float32)


class Masked(Counter):
    """Only one action is legal in each step."""

    def action_masks(self):
        return np.arange(2) == self.steps % 2

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class Echo(gymnasium.Env):
    """Observes (index, restarts, step, action, level). Some actions crash it, hang it, raise, or wait for ``gate``."""

    CRASH, HANG, BUG, WAIT = range(-4, 0)
    action_space = spaces.Discrete(10**9, start=-4)

    def __init__(self, length=10**9, gate=None, size=5):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.here, self.length, self.gate, self.level = env_context(), length, gate, 0

    def observe(self, action):
        return np.resize(
            [self.here.index, self.here.restarts, self.steps, action, self.level * 1.0], self.observation_space.shape
        )

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe((options or {}).get("echo", 0)), {}

    def step(self, action):
        if action in (self.CRASH, self.HANG, self.BUG):
            STRIKES[{self.CRASH: "kill", self.HANG: "hang", self.BUG: "bug"}[action]]()
        if action == self.WAIT:
            wait_for_file(self.gate)
        self.steps += 1
        return self.observe(action), float(action), self.steps == self.length, False, {"action": int(action)}

    def run(self, function):
        return function()

    def echo(self, value):
        return value


class LeavesArchivesOpen(gymnasium.Wrapper):
    """Relies on Python to close its files."""

    def __init__(self, folder):
        super().__init__(Counter(length=2))
        self.log = gzip.open(folder / f"{os.getpid()}.gz", "wt")  # noqa: SIM115
        self.log.write("kept")
        self.frames = zipfile.ZipFile(folder / f"{os.getpid()}.zip", "w")
        self.frames.writestr("frame", "kept")
