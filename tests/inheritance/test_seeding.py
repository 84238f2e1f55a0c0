"""A draw from a global generator gets a warning if the script's seed does not do what the user expects of it."""

import pytest

from tests.support import long, run_script, write_modules

UTILS = """
import os, random
import numpy as np
def set_seed(seed):
    os.environ["SEED"] = str(seed)
    random.seed(seed)
    np.random.seed(seed)
"""
SCRIPT = """
import random
import numpy as np
import safevec, utils
from tests.envs import Echo
{top_level}

class Drawing(Echo):
    def reset(self, seed=None, options=None):
        {in_reset}
        return super().reset(seed=seed)

if __name__ == "__main__":
    {in_main}
    with safevec.SafeVectorEnv([Drawing] * 2, spares=0, {options}) as envs:
        {later}
        envs.reset(seed=1)
        envs.step([0, 0])
"""


def warnings_of(folder, top_level="", in_main="pass", in_reset="pass", options="", later=""):
    write_modules(folder, utils=UTILS)
    source = SCRIPT.format(top_level=top_level, in_main=in_main, in_reset=in_reset, options=options, later=later)
    return [line for line in run_script(folder, source).stderr.splitlines() if "Warning" in line]


@pytest.mark.parametrize(
    ("top_level", "in_main", "draw", "name"),
    [
        ("", "utils.set_seed(1)", "np.random.rand()", "np.random"),
        long("import torch", "torch.manual_seed(1)", "torch.rand(1)", "torch's global generator"),
    ],
)
def test_a_draw_that_the_main_blocks_seed_does_not_reach(tmp_path, top_level, in_main, draw, name):
    [warning] = warnings_of(tmp_path, top_level, in_main, draw)
    assert f"draws from {name}, which is seeded in the trainer alone" in warning


def test_a_seed_that_a_learner_sets_after_the_start_counts_too(tmp_path):
    [warning] = warnings_of(tmp_path, later="np.random.seed(0)", in_reset="np.random.rand()")
    assert "draws from np.random, which is seeded in the trainer alone" in warning


def test_workers_that_draw_the_same_numbers(tmp_path):
    [warning] = warnings_of(tmp_path, "utils.set_seed(1)", in_reset="[random.random() for _ in range(1000)]")
    assert "environments 0 and 1 draw the same numbers from `random`" in warning


@pytest.mark.parametrize("options", ["", "seed=2"])
def test_a_seed_at_the_top_level_that_hides_the_main_blocks(tmp_path, options):
    [warning] = warnings_of(tmp_path, "np.random.seed(1)", "np.random.seed(2)", "np.random.rand(1000)", options)
    assert "draws from np.random, which a top level seeds again in each worker" in warning


@pytest.mark.parametrize(
    "case",
    [
        {"in_main": "utils.set_seed(1)"},
        {"in_main": "utils.set_seed(1)", "in_reset": "np.random.rand(), random.random()", "options": "seed=1"},
        {"top_level": "random.seed(1)", "in_reset": "random.seed(seed), random.random()"},
        {"in_reset": "np.random.rand(), random.random()"},
        {"top_level": "np.random.seed(1)", "in_reset": "np.random.rand()"},
        {
            "top_level": "np.random.seed(7)",
            "in_main": "np.random.seed(8)",
            "in_reset": "np.random.seed(seed), np.random.rand()",
        },
    ],
    ids=[
        "no draw",
        "the option seed",
        "seeded at each reset",
        "no seed at all",
        "only at the top level",
        "at a reset after all",
    ],
)
def test_other_seeding_gets_no_warning(tmp_path, case):
    assert warnings_of(tmp_path, **case) == []
