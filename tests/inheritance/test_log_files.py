"""An environment can find, move and roll over the log files of the handlers that a top level has made."""

import re

import pytest

from tests.inheritance.support import in_two_workers
from tests.support import run_script, write_modules

WORLD = """
import logging, logging.handlers, os
log = logging.getLogger("world")
STATE = {{"step": None}}

class Numbered(logging.handlers.RotatingFileHandler):
    episode = 0

    def emit(self, record):
        record.msg = f"{{self.episode}}-{{record.msg}}"
        super().emit(record)

class Stamping(logging.FileHandler):
    def emit(self, record):
        self.stream.write(f"{{STATE['step']}}-{{record.msg}}\\n")
        self.flush()

def stamp(record):
    record.step = STATE["step"]
    return record.msg != "unwanted"

{top_level}
log.addHandler(handler)

def play():
    STATE["step"] = 7
    {in_environment}
"""
SCRIPT = """
import logging, safevec, world
from tests.envs import Echo

{in_script}
with safevec.SafeVectorEnv([lambda: world and Echo()] * {workers}, spares=0) as envs:
    envs.call("run", world.play)
"""
ROTATING = "handler = logging.handlers.RotatingFileHandler('a.log', backupCount=2)"


def logs_after(folder, top_level, in_environment, in_script="", workers=1):
    """Return the words in each log file, once each worker's environment has run ``in_environment``."""
    write_modules(folder, world=WORLD.format(top_level=top_level, in_environment=in_environment))
    run_script(folder, SCRIPT.format(in_script=in_script, workers=workers))
    return {path.name: path.read_text().split() for path in folder.glob("*.log*") if path.stat().st_size}


@pytest.mark.posix  # On Windows, a file that the trainer has open cannot be renamed.
@pytest.mark.parametrize("delay", [False, True])
def test_an_environment_rolls_its_log_over_for_each_episode(tmp_path, delay):
    top_level = f"handler = logging.handlers.RotatingFileHandler('a.log', backupCount=2, delay={delay})"
    logs = logs_after(tmp_path, top_level, "[(handler.doRollover(), log.warning(number)) for number in range(5)]")
    assert logs == {"a.log": ["4"], "a.log.1": ["3"], "a.log.2": ["2"]}


def test_a_module_that_starts_a_new_log_for_each_run_does_so_once(tmp_path):
    (tmp_path / "a.log").write_text("yesterday")
    logs = logs_after(tmp_path, f"{ROTATING}\nhandler.doRollover()", "log.warning('today')", workers=3)
    assert logs == {"a.log": ["today"] * 3, "a.log.1": ["yesterday"]}


@pytest.mark.posix
def test_records_are_not_written_to_a_log_that_a_workers_import_has_deleted(tmp_path):
    top_level = f"os.path.exists('a.log') and os.remove('a.log')\n{ROTATING}"
    assert logs_after(tmp_path, top_level, "log.warning('kept')") == {"a.log": ["kept"]}


@pytest.mark.parametrize(
    "move",
    [
        "handler.setStream(open('b.log', 'a'))",
        "handler.close(); handler.baseFilename = os.path.abspath('b.log')",
    ],
)
def test_an_environment_points_its_modules_handler_at_another_file(tmp_path, move):
    logs = logs_after(tmp_path, ROTATING, f"log.warning('before'); {move}; log.warning('after')")
    assert logs == {"a.log": ["before"], "b.log": ["after"]}


@pytest.mark.parametrize(
    ("top_level", "change"),
    [
        ("handler = Numbered('a.log')", "handler.episode = 7"),
        pytest.param("handler = Stamping('a.log')", "pass", marks=pytest.mark.posix),
    ],
)
def test_a_handler_of_the_users_class_writes_the_environments_state(tmp_path, top_level, change):
    assert logs_after(tmp_path, top_level, f"{change}; log.warning('fell')") == {"a.log": ["7-fell"]}


@pytest.mark.parametrize(
    ("in_script", "expected"),
    [
        ("world.handler.addFilter(lambda record: record.msg != 'dull')", ["7-fell"]),
        ("world.handler.setFormatter(logging.Formatter('run-%(step)s'))", ["run-7", "run-7"]),
    ],
)
def test_a_modules_filter_sees_the_environment_though_the_script_has_changed_its_handler(tmp_path, in_script, expected):
    top_level = f"{ROTATING}\nhandler.addFilter(stamp)\nhandler.setFormatter(logging.Formatter('%(step)s-%(msg)s'))"
    in_environment = "[log.warning(text) for text in ('fell', 'unwanted', 'dull')]"
    assert logs_after(tmp_path, top_level, in_environment, in_script) == {"a.log": expected}


@pytest.mark.posix
@pytest.mark.parametrize("home", ["top_level", "in_script"])
def test_a_forked_child_and_the_trainer_do_not_overwrite_each_other(tmp_path, home):
    configure = "logging.basicConfig(filename='a.log', filemode='w', format='%(message)s')"
    child = "__import__('multiprocessing').get_context('fork').Process(target=log.warning, args=['child'])"
    setup = {"top_level": "handler = logging.NullHandler()", "in_script": ""}
    setup[home] += f"\n{configure}"
    logs = logs_after(
        tmp_path, in_environment=f"child = {child}; child.start(); child.join(); log.warning('env')", **setup
    )
    assert logs == {"a.log": ["child", "env"]}


@pytest.mark.posix
def test_a_scripts_handler_that_opens_its_file_for_each_record_gets_the_records_objects_in_the_worker(tmp_path):
    top_level = """
import fractions, logging, os

class Appending(logging.Handler):
    def emit(self, record):
        with open(f"{os.getpid()}.log", "a") as file:
            print(record.msg.numerator, file=file)

log = logging.getLogger("world")
log.addHandler(Appending())
"""
    in_two_workers(tmp_path, top_level, "log.warning(fractions.Fraction(3, 7))")
    assert [path.read_text() for path in tmp_path.glob("*.log")] == ["3\n"] * 2


@pytest.mark.parametrize("mode", ["a", "w"])
def test_an_environment_finds_and_changes_the_handler_of_a_basic_config_that_is_not_run_again(tmp_path, mode):
    top_level = f"""
import logging, sys
import torch
logging.basicConfig(filename="train.log", filemode={mode!r}, format="{{levelname}}-{{message}}", style="{{")
"""
    probe = """(
        logging.warning("first"),
        (handler := logging.root.handlers[0]).setLevel(logging.ERROR),
        logging.warning("quiet"),
        logging.error("loud"),
        logging.root.removeHandler(handler),
        logging.root.addHandler(logging.NullHandler()),
        logging.error("removed"),
        (handler.baseFilename, "torch" in sys.modules),
    )[-1]"""
    outputs, _ = in_two_workers(tmp_path, top_level, probe)
    assert outputs == [str((str(tmp_path / "train.log"), False))] * 2
    lines = (tmp_path / "train.log").read_text().splitlines()
    ours = [line for line in lines if line.partition("-")[2] in ("first", "quiet", "loud", "removed")]
    assert sorted(ours) == ["ERROR-loud"] * 2 + ["WARNING-first"] * 2


SETS_UP_LOGGING = "import logging; logging.basicConfig(filename='run.log', level='INFO', format='%(message)s')"
NOTES_ITS_SEED = """
import logging, os
SEED = os.getpid()
logging.getLogger("world").info("seed=%d", SEED)
with open("seeds.txt", "a") as file:
    print(SEED, file=file)
"""
SHOWS_THE_SEEDS = """
import random, safevec
from tests.envs import Echo
from tests.processes import kill_and_wait
random.seed(0)
with open("script.txt", "a") as file:
    print("once", file=file)

if __name__ == "__main__":
    with safevec.SafeVectorEnv([lambda: world and Echo()] * 2, spares=0) as envs:
        print(world.SEED, *envs.call("run", lambda: world.SEED))
        kill_and_wait(envs.pids[0])
        envs.reset()
        print(envs.call("run", lambda: world.SEED)[0])
"""


@pytest.mark.parametrize("who_sets_up_logging", ["module", "script above the import", "script below the import"])
def test_what_an_environments_module_logs_and_appends_in_a_rerun_is_kept(tmp_path, who_sets_up_logging):
    write_modules(tmp_path, world=(SETS_UP_LOGGING if who_sets_up_logging == "module" else "") + NOTES_ITS_SEED)
    imports = {
        "module": "import world",
        "script above the import": f"{SETS_UP_LOGGING}\nimport world",
        "script below the import": f"import world\n{SETS_UP_LOGGING}",
    }
    *first_seeds, restarts_seed = run_script(tmp_path, imports[who_sets_up_logging] + SHOWS_THE_SEEDS).stdout.split()
    logged = [] if who_sets_up_logging == "script below the import" else [*first_seeds, restarts_seed]
    assert sorted(re.findall(r"^seed=(\d+)", (tmp_path / "run.log").read_text(), re.MULTILINE)) == sorted(logged)
    assert sorted((tmp_path / "seeds.txt").read_text().split()) == sorted(first_seeds)
    assert (tmp_path / "script.txt").read_text() == "once\n"
