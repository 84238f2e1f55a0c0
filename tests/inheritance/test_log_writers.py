"""No line is lost or doubled when the trainer and its workers write to the same logs."""

import pytest

from tests.support import long, run_script, write_modules

pytestmark = pytest.mark.posix  # Windows' appends can overwrite each other.

WORLD = """
import logging, logging.handlers, sys
log = logging.getLogger("world")
log.setLevel(logging.INFO)
STEP = 0

class Holding(logging.Handler):
    def __init__(self, name, level=0):
        super().__init__(level)
        self.out = open(name, "a")

    def emit(self, record):
        self.out.write(f"{{STEP}}-{{record.msg}}\\n")

class Opening(logging.Handler):
    def __init__(self, name, level=0):
        super().__init__(level)
        self.out = name

    def emit(self, record):
        with open(self.out, "a") as file:
            file.write(f"{{STEP}}-{{record.msg}}\\n")

class Stamping(logging.FileHandler):
    def format(self, record):
        return f"{{STEP}}-{{record.msg}}"

    def emit(self, record):
        super().emit(record)

class Lazy(logging.Handler):
    out = None

    def emit(self, record):
        self.out = self.out or open("a.log", "a", buffering=1)
        self.out.write(f"{{record.msg}}\\n")

{in_module}

def play():
    global STEP
    STEP = 7
    {in_environment}
"""
SCRIPT = """
import logging, sys
{before_import}
import safevec, world
from tests.envs import Echo
from tests.processes import kill_and_wait
from world import log

{in_script}
with safevec.SafeVectorEnv([lambda: world and Echo()] * 2, spares=0) as envs:
    envs.call("run", world.play)
    {then}
"""


def run(folder, in_environment, in_module="", in_script="", then="pass", before_import=""):
    """Return the words in each log file, and the script's stderr."""
    write_modules(folder, world=WORLD.format(in_module=in_module, in_environment=in_environment))
    done = run_script(folder, SCRIPT.format(before_import=before_import, in_script=in_script, then=then))
    return {path.name: path.read_text().split() for path in folder.glob("*.log")}, done.stderr


@pytest.mark.parametrize(
    "opening",
    [
        "logging.basicConfig(filename='a.log', filemode='w', format='%(message)s')",
        "log.handlers or log.addHandler(logging.FileHandler('a.log', 'w'))",
    ],
    ids=["basicConfig", "if it has no handler"],
)
def test_code_that_opens_a_log_only_once_does_not_empty_it_in_a_worker(tmp_path, opening):
    (tmp_path / "a.log").write_text("yesterday")
    in_script = f"if __name__ == '__main__':\n    {opening}; log.info('first')"
    logs, stderr = run(tmp_path, f"{opening}; log.info('step')", in_script=in_script, then="log.info('last')")
    assert (logs, stderr) == ({"a.log": ["first", "step", "step", "last"]}, "")


@pytest.mark.parametrize(
    "added", ["handler", "logging.handlers.MemoryHandler(1, target=handler)"], ids=["on a logger", "behind another"]
)
def test_a_module_that_opens_a_log_at_its_import_does_not_empty_it_in_a_worker(tmp_path, added):
    in_module = f"handler = logging.FileHandler('a.log', 'w')\nlog.addHandler({added})"
    logs, stderr = run(tmp_path, "log.info('step')", in_module, "log.info('first')", then="log.info('last')")
    assert (logs, stderr) == ({"a.log": ["first", "step", "step", "last"]}, "")


@pytest.mark.parametrize("mode", ["a", "w"])
def test_an_environment_clears_and_flushes_its_modules_buffer(tmp_path, mode):
    buffer = f"logging.handlers.MemoryHandler(99, target=logging.FileHandler('a.log', '{mode}'))"
    logs, _ = run(
        tmp_path,
        "log.info('dull'); held.buffer.clear(); log.info('fell'); held.flush(); log.info('left')",
        f"held = {buffer}; log.addHandler(held)",
        then="assert open('a.log').read().split() == ['fell', 'fell']",
    )
    assert logs == {"a.log": ["fell", "fell", "left", "left"]}


@pytest.mark.parametrize(
    ("target", "change", "line"),
    [
        ("None", "setTarget(logging.FileHandler('a.log'))", "step"),
        ("logging.FileHandler('a.log')", "target.setFormatter(logging.Formatter('run-%(msg)s'))", "run-step"),
    ],
)
def test_the_scripts_change_to_a_buffers_target_holds(tmp_path, target, change, line):
    in_module = f"held = logging.handlers.MemoryHandler(99, target={target}); log.addHandler(held)"
    logs, _ = run(tmp_path, "log.info('step')", in_module, f"world.held.{change}")
    assert logs == {"a.log": [line, line]}


@pytest.mark.parametrize("delay", [False, True])
def test_a_file_handler_of_the_users_class_sees_the_environment_whatever_its_mode(tmp_path, delay):
    in_module = f"log.addHandler(Stamping('a.log', 'w', delay={delay}))"
    logs, _ = run(tmp_path, "log.info('step')", in_module, "log.info('first')", then="log.info('last')")
    assert logs == {"a.log": ["0-first", "7-step", "7-step", "0-last"]}


@pytest.mark.parametrize(
    "opening",
    [
        "log.addHandler(logging.FileHandler('a.log', 'w'))",
        "log.handlers.clear(); log.addHandler(logging.FileHandler('a.log', 'w'))",
        long("log.handlers = []; log.addHandler(logging.FileHandler('a.log', 'w'))"),
        long("logging.basicConfig(filename='a.log', filemode='w', force=True)"),
    ],
)
def test_code_that_opens_a_log_each_time_empties_it_though_the_trainer_has_tried_it(tmp_path, opening):
    logs, _ = run(tmp_path, opening, in_script="world.play(); log.info('trial')")
    assert logs == {"a.log": []}


def test_a_handler_that_a_trial_has_left_gets_no_later_episodes_but_the_scripts_own_does(tmp_path):
    in_module = """
def episode(number):
    handler = logging.FileHandler(f"episode{number}.log")
    log.addHandler(handler)
    log.info(number)
    return handler
"""
    in_script = "log.addHandler(logging.FileHandler('run.log')); world.episode(12)"
    logs, _ = run(tmp_path, "log.removeHandler(episode(1)); episode(2)", in_module, in_script)
    assert sorted(logs.pop("run.log")) == ["1", "1", "12", "2", "2"]
    assert logs == {"episode12.log": ["12"], "episode1.log": ["1", "1"], "episode2.log": ["2", "2"]}


def test_an_evaluation_environments_log_gets_no_record_of_the_training(tmp_path):
    then = (
        "log.addHandler(logging.FileHandler('evaluation.log')); logging.root.addHandler(logging.FileHandler('all.log'))"
    )
    training = "log.handlers or log.addHandler(logging.FileHandler('training.log')); log.info('step')"
    logs, _ = run(tmp_path, training, then=f"{then}; envs.call('run', world.play)")
    assert logs == {"training.log": ["step"] * 4, "evaluation.log": [], "all.log": ["step"] * 2}


def test_the_script_can_seek_in_the_file_that_it_has_put_in_place_of_stdout(tmp_path):
    in_script = "sys.stdout = open('a.log', 'w'); print('busy details')"
    logs, _ = run(tmp_path, "pass", in_script=in_script, then="sys.stdout.seek(0); print('done', end='')")
    assert logs == {"a.log": ["done", "details"]}


@pytest.mark.parametrize(("mode", "is_named"), [("w", True), ("a", False)])
def test_a_file_that_a_module_opens_at_its_first_use_is_named_if_a_worker_would_empty_it(tmp_path, mode, is_named):
    in_module = (
        f"FILE = None\ndef note():\n    global FILE\n    if FILE is None:\n        FILE = open('a.log', '{mode}')"
    )
    _, stderr = run(tmp_path, "note()", in_module, in_script="world.note()")
    assert ("`world.FILE` is an open file only here" in stderr) == is_named
    assert bool(stderr) == is_named


def test_a_handler_that_holds_its_own_file_sees_the_environment_and_loses_nothing_in_a_crash(tmp_path):
    logs, _ = run(
        tmp_path,
        "log.info('step')",
        "log.addHandler(Holding('a.log'))",
        in_script="log.info('heading')",
        then="kill_and_wait(envs.pids[0])",
    )
    assert logs == {"a.log": ["0-heading", "7-step", "7-step"]}


@pytest.mark.parametrize("kind", ["Holding", "Opening"])
def test_handlers_of_one_class_with_different_files_each_get_their_records(tmp_path, kind):
    logs, _ = run(
        tmp_path,
        f"log.addHandler({kind}('environment.log')); log.info('step')",
        f"log.addHandler({kind}('all.log')); log.addHandler({kind}('errors.log', logging.ERROR))",
        in_script=f"log.addHandler(world.{kind}('script.log'))",
        then="envs.close(); assert open('script.log').read()",
    )
    in_workers = ["7-step", "7-step"]
    assert logs.pop("errors.log", []) == []
    assert logs == {"all.log": in_workers, "environment.log": in_workers, "script.log": ["0-step", "0-step"]}


def test_a_handler_that_opens_its_file_at_its_first_record_doubles_no_line(tmp_path):
    then = "log.info('trainer'); envs.call('run', world.play)"
    logs, _ = run(tmp_path, "log.info('step')", "log.addHandler(Lazy())", then=then)
    assert logs == {"a.log": ["step", "step", "trainer", "step", "step"]}


def test_a_modules_console_handler_follows_the_file_that_the_script_has_put_in_place_of_stdout(tmp_path):
    logs, _ = run(
        tmp_path,
        "log.info('step')",
        "log.addHandler(logging.StreamHandler(sys.stdout))",
        before_import="sys.stdout = open('a.log', 'a')",
    )
    assert logs == {"a.log": ["step", "step"]}
