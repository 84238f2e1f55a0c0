import inspect
import pydoc

import numpy as np
import pytest

import safevec
from safevec import SafeVecError, SafeVectorEnv
from safevec._options import OPTIONS, Options
from tests.envs import Counter
from tests.support import ROOT, environ, run_python, write_script


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_workers": 2}, "unknown option 'num_workers'. Did you mean 'n_workers'"),
        ({"batchsize": 1}, "Did you mean 'batch_size'"),
        ({"n_workers": "Auto"}, "Did you mean 'auto'"),
        ({"n_workers": 0}, "n_workers must be an integer of 1 or more"),
        ({"n_workers": True}, "n_workers must be"),
        ({"seed": -1}, "seed must be"),
        ({"step_timeout": 0}, "positive number"),
        ({"step_timeout": float("nan")}, "positive number"),
        ({"crash_reward": float("nan")}, "finite"),
        ({"replay_methods": "set_level"}, "a list of names"),
        ({"restart_on": [int]}, "exception types"),
        ({"restart_on": int}, "exception types"),
        ({"env_vars": {"A": None}}, "env_vars must be"),
        ({"env_vars": lambda index: index}, r"env_vars\(0\) returned 0"),
        ({"max_memory": 4}, "bytes"),
        ({"base_port": 65535, "ports_per_env": 2}, "past the last port"),
        ({"backend": "rey"}, "Did you mean 'ray'"),
        ({"resources": {"CPU": 1}}, "backend='ray'"),
        ({"batch_size": 2}, "only 1 environments"),
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"worker": print}, "custom `worker`"),
    ],
)
def test_a_wrong_option_fails_at_once_and_says_what_is_right(given, message):
    with pytest.raises(SafeVecError, match=message):
        SafeVectorEnv([Counter], **given)


def test_numpy_integers_are_integers():
    assert type(Options({"seed": np.int64(3)}).seed) is int


@pytest.mark.parametrize("name", ["SafeSubprocVecEnv", "SafeVectorEnv", "SafeParallelVecEnv", "SafeEnv", "EpisodePool"])
def test_help_shows_every_option(name):
    cls = getattr(safevec, name)
    assert set(OPTIONS) <= set(inspect.signature(cls).parameters) and ":param on_crash: " in pydoc.render_doc(cls)


@pytest.mark.long
def test_a_type_checker_catches_a_misspelt_option(tmp_path):
    pytest.importorskip("mypy")
    source = "from safevec import SafeVectorEnv as V\nV([], n_workers='auto')\nV([], n_worker=2)\nV([], on_nan='no')"
    script, settings = write_script(tmp_path, source), {"env": environ(MYPYPATH=str(ROOT)), "expect": 1}
    lines = run_python(tmp_path, "-m", "mypy", "--follow-imports=silent", script, **settings).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if "error:" in line] == ["3", "4"] and '"n_workers"' in lines[0]
