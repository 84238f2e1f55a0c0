"""A cached function of the script starts empty in a worker, so a change to its result gets a warning."""

import pytest

from tests.support import run_script

SCRIPT = """
import functools, safevec
from tests.envs import Echo

@functools.lru_cache(maxsize=None)
def get_config():
    return {{"gravity": 9.8}}

def make_env():
    get_config()["built"] = True
    return Echo()

{change}
safevec.SafeVectorEnv([make_env], spares=0).close()
"""


@pytest.mark.parametrize(
    ("change", "warnings"),
    [
        ("get_config()['gravity'] = 1.6", 1),
        ("config = get_config()\nconfig.update(gravity=1.6)\nconfig['wind'] = 2", 1),
        ("config = get_config()\nprint(config['gravity'])", 0),
        ("config = dict(get_config())\nconfig['gravity'] = 1.6", 0),
    ],
)
def test_only_a_change_in_the_trainer_gets_a_warning(tmp_path, change, warnings):
    errors = run_script(tmp_path, SCRIPT.format(change=change)).stderr
    assert errors.count("what the cached function `get_config` has returned") == warnings
