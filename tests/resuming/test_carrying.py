"""What outlives a reset is carried through a resume and a checkpoint, or the user is told."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest

from safevec import SafeEnv, SafeVectorEnv, env_context
from tests.cli.support import findings
from tests.envs import wait_for_file
from tests.processes import kill_and_wait, wait_until
from tests.resuming import keepers
from tests.resuming.runs import verdicts

QUICK = (
    *(keepers.Visits, keepers.Hidden, keepers.Connects, keepers.InOtherModules, keepers.Iterates),
    *(keepers.Logs, keepers.InARow, keepers.OpensAnAccount, keepers.Farms, keepers.Flocks),
)


def each_of(classes):
    return [pytest.param(cls, marks=() if cls in QUICK else pytest.mark.long) for cls in classes]


@pytest.mark.parametrize("factory", each_of(keepers.EXACT))
def test_it_is_exact_with_no_warning(factory):
    assert verdicts(factory, 69) == ("exact", "exact")


@pytest.mark.parametrize("factory", each_of(keepers.TOLD))
def test_it_is_told(factory):
    assert verdicts(factory, 69) == ("told", "told")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_value_that_the_user_has_set_gets_no_warning():
    with SafeEnv(lambda: gymnasium.make("CartPole-v1"), on_crash="resume", spares=0) as env:
        for number in range(6):
            env.reset(seed=number)
            if number == 4:
                env.set_wrapper_attr("gravity", 20.0)
        kill_and_wait(env.pids[0])
        env.step(0)
        env.load_state_dict(env.state_dict())
        assert (env.get_wrapper_attr("gravity"), env.crashes[0].not_carried) == (20.0, ())


def test_the_warning_the_report_and_the_log_name_the_attribute(tmp_path):
    with SafeEnv(keepers.DrawsWhenBuilt, on_crash="resume", crash_log=tmp_path / "log", spares=0) as env:
        env.reset()
        kill_and_wait(env.pids[0])
        with pytest.warns(match=r"DrawsWhenBuilt\.layout"):
            env.step(0)
        (report,) = env.crashes
    assert report.not_carried == ("DrawsWhenBuilt.layout",)
    assert "nothing is lost" not in str(report)
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert json.loads(line)["not_carried"] == ["DrawsWhenBuilt.layout"]
    assert json.loads(line)["recovery_seconds"] == report.recovery_seconds


def test_no_object_is_made_without_the_attributes_that_lie_beyond_a_snapshots_limit():
    with SafeEnv(keepers.HasALargeGrid, on_crash="resume", spares=0) as env:
        env.reset(seed=0)
        env.reset()
        env.reset()
        kill_and_wait(env.pids[0])
        with pytest.warns(match="whatever lies beyond the first 20,000 values of HasALargeGrid"):
            env.step(0)
        assert [report.resumed for report in env.crashes] == [True]


def test_the_log_has_a_crash_while_its_restart_is_still_under_way(tmp_path):
    def read_the_log_and_open_the_gate():
        line = wait_until(lambda: (tmp_path / "log").exists() and (tmp_path / "log").read_text())
        (tmp_path / "gate").touch()
        return line

    def factory():
        if env_context().restarts:
            wait_for_file(tmp_path / "gate")
        return keepers.Counts()

    with SafeVectorEnv([factory], crash_log=tmp_path / "log", spares=0) as envs:
        envs.reset()
        kill_and_wait(envs.pids[0])
        with ThreadPoolExecutor() as threads:
            early_line = threads.submit(read_the_log_and_open_the_gate)
            envs.step([0])
    assert json.loads(early_line.result())["recovery_seconds"] is None
    assert json.loads((tmp_path / "log").read_text())["recovery_seconds"] == envs.crashes[0].recovery_seconds


def test_all_workers_share_a_hash_seed_that_yields_to_the_users_own(monkeypatch):
    class Hashes(keepers.Counts):
        def hashed(self):
            return os.environ["PYTHONHASHSEED"], hash("text")

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with SafeVectorEnv([Hashes] * 2) as envs:
        assert len(set(envs.call("hashed"))) == 1
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    with SafeVectorEnv([Hashes], seed=1) as envs:
        assert envs.call("hashed")[0][0] == "7"


@pytest.mark.long
def test_the_doctor_finds_what_no_snapshot_can_see(tmp_path):
    found = findings(tmp_path, "tests.resuming.keepers:Native")
    assert found["resume"]["status"] == "warning"
    assert found["resume"]["detail"] == "after a resume, the observation of step 0 in episode 4 differs"
    assert found["render"]["status"] == "skipped"
