"""What users stored with a release opens, and what they store now names nothing private."""

import copy
import json
import pickle
import pickletools

import gymnasium
import numpy as np
import pytest

import safevec
from tests.support import ROOT, run_python

RELEASED = ROOT / "tests" / "released"
needs_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="the sample's arrays were pickled by numpy 2")


@needs_numpy_2
def test_an_episode_and_a_report_of_version_1_open_in_a_fresh_process(tmp_path):
    code = (
        f"import pickle; stored = pickle.load(open({str(RELEASED / 'objects-v1.pickle')!r}, 'rb')); import safevec; "
        "episode, report = stored['episode'], stored['report']; "
        "assert (type(episode), type(report)) == (safevec.Episode, safevec.CrashReport); "
        "assert len(episode.observations) == len(episode.returns(1)) + 1 > 1; print(report)"
    )
    assert run_python(tmp_path, "-c", code).stdout.startswith("environment 0 crashed during idle: SIGKILL")


def test_every_public_name_of_version_1_opens():
    stored = pickle.loads((RELEASED / "names-v1.pickle").read_bytes())
    assert len(stored["names"]) == 11 and all(getattr(safevec, each.__name__) is each for each in stored["names"])
    assert (stored["context"], stored["context"].ports) == (safevec.EnvContext(3, 7, 1), (5005,))
    assert (type(stored["loop"]), stored["loop"].report.cause) == (safevec.CrashLoopError, "SIGKILL")


def test_a_crash_log_of_version_1_opens(tmp_path):
    assert "SIGKILL" in run_python(tmp_path, "-m", "safevec", "crashes", RELEASED / "crashes-v1.jsonl").stdout


@needs_numpy_2
def test_a_state_of_version_1_goes_on():
    factories = [lambda: gymnasium.make("CartPole-v1")] * 2
    plain = gymnasium.vector.SyncVectorEnv(factories)
    plain.reset(seed=0)
    expected = [plain.step([0, 1])[0] for _ in range(30)]
    with safevec.SafeVectorEnv(factories, n_workers=1) as envs:
        observations = envs.load_state_dict(json.loads((RELEASED / "state-v1.json").read_text()))
        np.testing.assert_array_equal([observations, *(envs.step([0, 1])[0] for _ in range(27))], expected[2:])


@needs_numpy_2
def test_the_pickles_of_version_2_open():
    stored = pickle.loads((RELEASED / "objects-v2.pickle").read_bytes())
    episode = stored["episode"]
    assert (len(episode.observations), episode.seed, episode.final_info, episode.infos) == (
        len(episode) + 1,
        3,
        None,
        None,
    )
    assert (stored["report"].cause, stored["report"].resumed, stored["report"].not_carried) == ("SIGKILL", True, ())
    assert "nothing is lost" in str(stored["report"])
    assert (stored["stats"].steps, stored["stats"].operation) == (4, "idle")
    assert (stored["loop"].report, stored["loop"].results) == (stored["report"], {})
    assert stored["context"] == safevec.EnvContext(3, 7, 1)
    assert [getattr(safevec, each.__name__) for each in stored["names"]] == stored["names"]


@needs_numpy_2
def test_a_recording_of_version_1_is_played_exactly(tmp_path):
    output = run_python(tmp_path, "-m", "safevec", "reproduce", RELEASED / "recording-v1.zip").stdout
    assert "SIGKILL" in output
    assert "3 steps and calls, and no fault" in output
    assert "differ" not in output


def test_new_pickles_name_nothing_private_and_keep_every_field():
    stored = pickle.loads((RELEASED / "names-v1.pickle").read_bytes())
    episode = safevec.Episode(np.zeros((2, 1)), np.zeros(1), np.ones(1), True, False, 5, 0)
    data = pickle.dumps({**stored, "episode": episode, "all": [getattr(safevec, name) for name in safevec.__all__]})
    assert {word for _, word, _ in pickletools.genops(data) if str(word).startswith("safevec")} == {"safevec"}
    again = pickle.loads(data)
    assert again["loop"].report == stored["loop"].report and again["context"].ports == (5005,)
    assert (
        repr(again["episode"]) == repr(copy.deepcopy(episode)) and vars(again["episode"]).keys() == vars(episode).keys()
    )


def test_a_pickle_from_a_later_release_says_so():
    data = pickle.dumps(safevec.Episode(0, 0, 0, True, False, 5, 0), 0)
    with pytest.raises(safevec.SafeVecError, match=r"format 9.*Upgrade safevec"):
        pickle.loads(data.replace(b"I2\n", b"I9\n"))
