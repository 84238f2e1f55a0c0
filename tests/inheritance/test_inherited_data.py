"""``inherit=`` gives a worker's module the trainer's data, also in its order and under its names."""

from tests.support import run_script, write_modules

CONFIG = """
import collections, types
TASKS = {"reach": 1, "push": {"near": 1, "far": 2}}
ORDERED = collections.OrderedDict(a=1, b=2)
MIXED = {"a": 1, "function": len, "b": 2}
WEIGHTS = types.SimpleNamespace(speed=1, goal=2)
EASY = {"gravity": 1}
HARD = {"gravity": 9}
CHOSEN = EASY
STAGES = {"first": EASY, "second": EASY}

def shown():
    return repr((TASKS, ORDERED, MIXED, WEIGHTS, EASY, HARD, CHOSEN, CHOSEN is HARD, STAGES, STAGES["first"] is EASY))
"""
SCRIPT = """
import config, safevec, types
from tests.envs import Echo
from tests.processes import kill_and_wait

config.TASKS = {"pick": 3, "push": {"far": 2, "near": 1}, "reach": 1}
config.ORDERED.move_to_end("a")
config.MIXED = {"b": 2, "function": len, "a": 1}
config.WEIGHTS = types.SimpleNamespace(goal=2, speed=1)
config.CHOSEN = config.STAGES["second"] = config.HARD
print(config.shown())
with safevec.SafeVectorEnv([lambda: config and Echo()], inherit=[config], spares=0) as envs:
    for _ in range(2):
        print(*envs.call("run", config.shown))
        kill_and_wait(envs.pids[0])
"""


def test_a_worker_and_its_successor_show_the_same_data_as_the_trainer(tmp_path):
    write_modules(tmp_path, config=CONFIG)
    done = run_script(tmp_path, SCRIPT)
    in_trainer, *in_workers = done.stdout.splitlines()
    assert in_workers == [in_trainer] * 2
    assert "Warning" not in done.stderr
