"""The examples in the README, the docs and examples/ run as written."""

import dataclasses
import json
import re
import subprocess
import sys

import pytest

import safevec
from safevec._options import OPTIONS
from tests.processes import wait_until
from tests.support import ROOT, code_blocks, environ, long, run_python, run_script

PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]
# Ray's example, and the recipes for simulators and other libraries, run with the tests that have those.
RUN_HERE = [page for page in PAGES if code_blocks(page) and page.name not in ("ray.md", "libraries.md")]
SLOW_PAGES = ("checkpoints.md", "crashes.md", "migrating.md", "multi-agent.md", "speed.md")


@pytest.mark.parametrize(
    "page", [long(page) if page.name in SLOW_PAGES else page for page in RUN_HERE], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_order_as_one_script(page, tmp_path):
    if page.name == "multi-agent.md":
        pytest.importorskip("mpe2", "1.2")
    done = run_script(tmp_path, "\n".join(code for _, code in code_blocks(page)))
    assert "Traceback" not in done.stderr


def test_the_recipe_for_a_text_environment_runs(tmp_path):
    source = dict(code_blocks(ROOT / "docs" / "libraries.md"))["A text environment under asyncio"]
    assert run_script(tmp_path, source).stdout == "[1.0, 1.0, 1.0]\n"


@pytest.mark.simulators
@pytest.mark.parametrize("heading", ["TorchRL", "Tianshou", "skrl", "RL Zoo", "Minari"])
def test_the_recipe_for_another_library_runs(heading, tmp_path):
    source = dict(code_blocks(ROOT / "docs" / "libraries.md"))[heading]
    done = run_script(tmp_path, source, env=environ(MINARI_DATASETS_PATH=str(tmp_path / "datasets")))
    assert "Traceback" not in done.stderr


@pytest.mark.simulators
def test_the_atari_recipe_gives_what_sb3s_own_function_does(tmp_path):
    blocks = dict(code_blocks(ROOT / "docs" / "migrating.md"))
    comparison = """
ours = make_atari(n_envs=1)
theirs = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), 4)
ours.reset()
theirs.reset()
print(all((ours.step([1])[0] == theirs.step([1])[0]).all() for _ in range(99)))
"""
    assert run_script(tmp_path, blocks["Atari"] + comparison).stdout == "True\n"


@pytest.mark.long
@pytest.mark.parametrize("name", ["ppo_through_crashes", "policy_gradient", "preempted"])
def test_an_example_learns(name, tmp_path):
    output = run_python(tmp_path, ROOT / "examples" / f"{name}.py").stdout
    assert max(map(int, re.findall(r"mean return (\d+)", output))) > 100  # random actions score 22


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_shared_policy_beats_random_actions_through_kills(tmp_path):
    # Not a pipe: under wine this script starts the desktop, which would keep one open.
    with open(tmp_path / "output", "w") as file:
        command = [sys.executable, ROOT / "examples" / "shared_policy.py"]
        subprocess.run(command, cwd=tmp_path, env=environ(), stdout=file, timeout=390, check=True)
    output = (tmp_path / "output").read_text()
    crashes, learned, random = map(float, re.findall(r"-?\d+(?:\.\d)?", output.splitlines()[-1]))
    assert crashes >= 3 and learned > random + 3


@pytest.mark.long
@pytest.mark.timeout(300)
def test_ppo_at_its_own_pace_learns_as_much(tmp_path):
    pytest.importorskip("matplotlib")
    output = run_python(tmp_path, ROOT / "examples" / "uneven_ppo.py", 1, timeout=290).stdout
    lockstep, own_pace = map(int, re.findall(r"mean return (\d+)", output))
    assert own_pace > 0.7 * lockstep > 60
    assert (tmp_path / "uneven_ppo.png").exists()


@pytest.mark.long
@pytest.mark.timeout(240)
def test_an_evaluation_that_is_killed_half_way_goes_on(tmp_path):
    script = ROOT / "examples" / "evaluate.py"
    results = tmp_path / "evaluation" / "results.jsonl"
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, env=environ()) as first:
        wait_until(lambda: results.exists() and results.read_text().count("\n") >= 15, 90)
        first.kill()
    output = run_python(tmp_path, script).stdout
    assert 15 <= int(output.split()[0]) < 40
    assert sorted(json.loads(line)["seed"] for line in results.read_text().splitlines()) == list(range(100, 140))
    assert re.search(r"Success rate: \d+%\nSeed 107 failed: .*SIGSEGV.*\nSeed 131 failed: .*time-out", output)


def test_the_reference_has_every_public_name_option_and_field():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    fields = [field.name for cls in (safevec.CrashReport, safevec.Episode) for field in dataclasses.fields(cls)]
    assert [name for name in (*safevec.__all__, *OPTIONS, *fields) if f"`{name}" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
