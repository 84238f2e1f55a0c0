"""Each of a worker's log records reaches each handler once, as it would under the stock classes."""

import datetime
import decimal
import http
import logging
import os
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safevec import SafeVectorEnv
from safevec._system.process.unsent import UnsentRecords
from tests.envs import Echo, Scripted, strike
from tests.inheritance.support import in_two_workers
from tests.processes import alive, wait_until
from tests.support import SHARED, run_script, write_modules


@pytest.fixture(scope="module")
def shared_envs():
    with SafeVectorEnv([Echo], env_vars=SHARED) as envs:
        yield envs


def test_logging_never_blocks_while_the_trainer_is_elsewhere(shared_envs, tmp_path, caplog):
    def log_much():
        for _ in range(2000):
            logging.getLogger("simulator").warning("x" * 1000)
        (tmp_path / "done").touch()

    shared_envs.call_async("run", log_much)
    wait_until((tmp_path / "done").exists)
    shared_envs.call_wait()
    wait_until(lambda: shared_envs.call("echo", 0) and len(caplog.records) == 2000)


def test_a_private_handler_runs_in_the_worker_and_a_bad_record_raises_nothing(shared_envs, tmp_path, caplog):
    def log():
        private = logging.getLogger("private")
        private.propagate = False
        private.addHandler(logging.FileHandler(tmp_path / "log"))
        private.warning("from %d", os.getpid())
        logging.getLogger("simulator").warning("%d", "no number")
        logging.getLogger("simulator").warning("held", extra={"stream": sys.stdin})

    shared_envs.call("run", log)
    assert (tmp_path / "log").read_text() == f"from {shared_envs.pids[0]}\n"
    assert "held" in caplog.text
    assert "from" not in caplog.messages


def test_an_environments_handler_runs_in_the_worker_though_the_trainer_has_built_one_too(tmp_path):
    source = """
        import logging, safevec
        from tests.envs import Echo

        class Keeping(logging.Handler):
            def emit(self, record):
                self.messages = [*getattr(self, "messages", []), record.getMessage()]

        class Chatty(Echo):
            def __init__(self):
                super().__init__()
                self.handler = Keeping()
                logging.getLogger("simulator").addHandler(self.handler)

            def chat(self):
                logging.getLogger("simulator").warning("collision")
                return self.handler.messages

        in_trainer = Chatty()
        with safevec.SafeVectorEnv([Chatty]) as envs:
            print(*envs.call("chat"))
        print(hasattr(in_trainer.handler, "messages"))
    """
    assert run_script(tmp_path, source).stdout == "['collision']\nFalse\n"


def test_a_record_is_filtered_and_written_once_and_a_dict_stays_one(tmp_path):
    top_level = """
import json, logging, os

class AsJson(logging.Formatter):
    def format(self, record):
        return json.dumps(record.msg)

def count_passes(record):
    record.msg = {**record.msg, "passes": record.msg["passes"] + 1}
    return True

handler = logging.FileHandler(f"{os.getpid()}.jsonl")
handler.setFormatter(AsJson())
log = logging.getLogger("simulator")
log.addHandler(handler)
log.addFilter(count_passes)
"""
    in_two_workers(tmp_path, top_level, "log.warning({'passes': 0})")
    assert "".join(path.read_text() for path in tmp_path.glob("*.jsonl")) == '{"passes": 1}\n' * 2


def test_an_environments_basic_config_does_nothing_after_the_top_levels(tmp_path):
    top_level = "import logging\nlogging.basicConfig(filename='train.log', level=logging.WARNING)"
    probe = "(logging.basicConfig(level=logging.DEBUG), logging.debug('detail'), logging.warning('trouble'))"
    _, errors = in_two_workers(tmp_path, top_level, probe)
    log = (tmp_path / "train.log").read_text()
    assert log.count("trouble") == 2
    assert "detail" not in log + errors


def test_a_handler_that_the_trainer_has_removed_does_not_come_back_with_an_import(tmp_path):
    library = """
        import logging
        logging.basicConfig(format="root's %(message)s")
        logging.getLogger("simulator").addHandler(logging.StreamHandler())
        def tick():
            logging.getLogger("simulator").warning("tick")
    """
    write_modules(tmp_path, library=library)
    source = """
        import logging, safevec, library
        from tests.envs import Echo

        logging.getLogger("simulator").handlers.clear()
        logging.basicConfig(filename="train.log", format="%(message)s", force=True)
        with safevec.SafeVectorEnv([Echo]) as envs:
            envs.call("run", library.tick)
    """
    assert run_script(tmp_path, source).stderr == ""
    assert (tmp_path / "train.log").read_text() == "tick\n"


def test_a_function_that_sets_up_logging_holds_in_workers_with_no_warning(tmp_path):
    utils = """
        import logging
        def setup_logging():
            logging.basicConfig(filename="train.log", level=logging.INFO, format="%(levelname)s %(message)s")
            logging.addLevelName(25, "EPISODE")
            logging.captureWarnings(True)
    """
    write_modules(tmp_path, utils=utils)
    source = """
        import logging, warnings, safevec, utils
        from tests.envs import Echo

        def talk():
            logging.basicConfig(filename="own.log", level=logging.DEBUG)
            logging.debug("detail")
            logging.log(25, "done")
            warnings.warn("unstable")

        utils.setup_logging()
        with safevec.SafeVectorEnv([Echo]) as envs:
            envs.call("run", talk)
    """
    assert run_script(tmp_path, source).stderr == ""
    log = (tmp_path / "train.log").read_text()
    assert log.startswith("EPISODE done\n")
    assert "UserWarning: unstable" in log
    assert "detail" in (tmp_path / "own.log").read_text()


@pytest.mark.posix  # Windows throws away what is in a dead process's socket.
def test_the_records_that_wait_for_a_busy_trainer_outlive_a_crash(caplog):
    def step(action):
        for number in range(2000):
            logging.getLogger("solver").warning("iteration %d", number)
        strike("segfault")

    with SafeVectorEnv([lambda: Scripted(step)], spares=0) as envs:
        envs.reset()
        (pid,) = envs.pids
        envs.step_async([0])
        wait_until(lambda: not alive(pid))
        envs.step_wait()
    messages = [record.getMessage() for record in caplog.records if record.name == "solver"]
    assert messages == [f"iteration {number}" for number in range(2000)]


@given(st.lists(st.binary(min_size=1, max_size=20), max_size=30), st.integers(0, 30))
def test_the_latest_unsent_records_are_kept_whole_and_in_order(records, sent):
    ring = UnsentRecords(memoryview(bytearray(16 + 128)))
    positions = [ring.add(record) for record in records]
    for position in positions[:sent]:
        ring.mark_sent(position)
    unsent = records[sent:]
    while sum(len(record) + 4 for record in unsent) > 96:  # A quarter of the ring is never read.
        del unsent[0]
    assert ring.read() == unsent


def test_a_record_in_the_trainer_has_its_exception(shared_envs, caplog):
    def log():
        try:
            {}["missing"]
        except KeyError:
            logging.getLogger("simulator").exception("failed")

    shared_envs.call("run", log)
    kind, error, _ = caplog.records[0].exc_info
    assert issubclass(kind, KeyError)
    assert str(error) == "'missing'"
    assert '{}["missing"]' in logging.Formatter().formatException(caplog.records[0].exc_info)


@pytest.mark.posix
def test_a_top_level_handlers_filter_runs_in_the_worker(tmp_path):
    top_level = """
import logging, os

def runs_in_its_own_process(record):
    record.is_own = record.process == os.getpid()
    return True

log = logging.getLogger("simulator")
for name, mode in [("appended", "a"), ("written", "w"), ("changed", "a")]:
    handler = logging.FileHandler(name, mode)
    handler.addFilter(runs_in_its_own_process)
    handler.setFormatter(logging.Formatter("%(is_own)s"))
    log.addHandler(handler)
if __name__ == "__main__":
    handler.setLevel(logging.INFO)
"""
    in_two_workers(tmp_path, top_level, "log.warning('')")
    assert (tmp_path / "appended").read_text().split() == ["True"] * 2
    assert (tmp_path / "written").read_text().split() == ["True"] * 2
    assert (tmp_path / "changed").read_text().split() == ["True"] * 2


@pytest.mark.parametrize(
    "take_over",
    [
        "logging.basicConfig(filename='own.log', force=True)",
        "logging.root.addHandler(logging.handlers.QueueHandler(queue.Queue()))",
    ],
)
def test_an_environment_that_takes_the_root_logger_over_sends_the_trainer_nothing(tmp_path, take_over):
    top_level = "import logging.handlers, queue\nlogging.basicConfig(filename='train.log')"
    probe = f"(logging.warning('before'), __import__('logging.handlers'), {take_over}, logging.warning('after'))"
    in_two_workers(tmp_path, top_level, probe)
    log = (tmp_path / "train.log").read_text()
    assert log.count("root:before") == 2
    assert "root:after" not in log


def test_a_filter_and_a_switch_that_the_main_block_gives_a_logger_hold_with_no_warning(tmp_path):
    write_modules(tmp_path, world="import logging\nlog = logging.getLogger('world')")
    top_level = """
import logging
from world import log
log.addHandler(logging.FileHandler("world.log"))
if __name__ == "__main__":
    log.addFilter(lambda record: record.msg == "wanted")
    log.propagate = False
"""
    _, errors = in_two_workers(tmp_path, top_level, "(log.warning('wanted'), log.warning('unwanted'))")
    assert (tmp_path / "world.log").read_text().split() == ["wanted"] * 2
    assert "workers do not see" not in errors


@pytest.mark.parametrize(
    ("marking", "expected"), [("written", ["marked", "marked"]), ("appended", ["plain", "marked"])]
)
def test_handlers_see_each_others_changes_in_the_scripts_order(tmp_path, marking, expected):
    top_level = f"""
import logging

def mark(record):
    record.msg = "marked"
    return True

handlers = {{"written": logging.FileHandler("written", "w"), "appended": logging.FileHandler("appended")}}
handlers[{marking!r}].addFilter(mark)
logging.basicConfig(handlers=list(handlers.values()), format="%(message)s")
log = logging.getLogger("world")
"""
    in_two_workers(tmp_path, top_level, "log.warning('plain')")
    assert [(tmp_path / name).read_text().splitlines()[0] for name in ("written", "appended")] == expected


@pytest.mark.parametrize(
    ("in_script", "in_environment"),
    [("world.log.propagate = True", "None"), ("pass", "setattr(world.log, 'propagate', True)")],
)
def test_a_logger_that_its_module_keeps_from_the_root_can_be_heard_again(tmp_path, in_script, in_environment):
    write_modules(tmp_path, world="import logging\nlog = logging.getLogger('world')\nlog.propagate = False")
    source = f"""
        import logging, safevec, world
        from tests.envs import Echo

        logging.basicConfig(filename="train.log", format="%(message)s")
        {in_script}
        with safevec.SafeVectorEnv([lambda: world and Echo()], spares=0) as envs:
            envs.call("run", lambda: ({in_environment}, world.log.warning("heard")))
    """
    run_script(tmp_path, source)
    assert (tmp_path / "train.log").read_text() == "heard\n"


def test_the_scripts_level_wins_over_that_of_a_module_which_an_entry_point_imports(tmp_path):
    world = """
        import logging
        from tests.envs import Echo
        log = logging.getLogger("world")
        log.setLevel(logging.ERROR)
        log.propagate = False
    """
    write_modules(tmp_path, world=world)
    source = """
        import logging, gymnasium, safevec, world

        def make():
            logging.getLogger("factory").setLevel(logging.INFO)
            return gymnasium.make("World-v0")

        gymnasium.register("World-v0", f"{world.__name__}:Echo", disable_env_checker=True)
        logging.basicConfig(filename="train.log", format="%(message)s")
        logging.getLogger("factory").setLevel(logging.ERROR)
        world.log.setLevel(logging.INFO)
        world.log.propagate = True
        with safevec.SafeVectorEnv([make], spares=0) as envs:
            envs.call("run", lambda: [logging.getLogger(name).info(name) for name in ("world", "factory")])
    """
    assert "workers do not see" not in run_script(tmp_path, source).stderr
    assert (tmp_path / "train.log").read_text().split() == ["world", "factory"]


@pytest.mark.parametrize(
    ("logged", "arrived"),
    [
        (("step %d of %s", 3, "easy"), ("step %d of %s", (3, "easy"))),
        (("step %(step)d", {"step": 3}), ("step %(step)d", {"step": 3})),
        (("%d in %s", 3, range(5)), ("%d in %s", (3, "range(0, 5)"))),
        (("100%% of %r", range(5)), ("100% of range(0, 5)", ())),
    ],
)
def test_a_record_keeps_its_arguments_if_they_give_the_same_text(shared_envs, caplog, logged, arrived):
    shared_envs.call("run", lambda: logging.getLogger("simulator").warning(*logged))
    [record] = caplog.records
    assert (record.msg, record.args) == arrived


@pytest.mark.parametrize("message", [{"seen": {3}, "steps": 2}, [range(5), 2]])
def test_a_container_arrives_as_one_and_gives_the_same_text(shared_envs, caplog, message):
    shared_envs.call("run", lambda: logging.getLogger("simulator").warning(message))
    [record] = caplog.records
    assert isinstance(record.msg, type(message))
    assert record.getMessage() == str(message)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="an IntEnum prints as its name there")
def test_an_int_enum_arrives_as_a_number(shared_envs, caplog):
    shared_envs.call("run", lambda: logging.getLogger("simulator").warning("", extra={"status": http.HTTPStatus.OK}))
    assert caplog.records[0].status == 200


@pytest.mark.parametrize("value", [decimal.Decimal("1.50"), datetime.date(2020, 1, 2)])
def test_a_price_or_a_date_arrives_as_it_is(shared_envs, caplog, value):
    shared_envs.call("run", lambda: logging.getLogger("simulator").warning("", extra={"value": value}))
    assert caplog.records[0].value == value


@pytest.mark.parametrize(
    "logged", [("at %s", np.array([1 / 3])), ("at %s", [np.array([1 / 3])]), ([np.array([1 / 3])],)]
)
def test_an_array_is_shown_with_the_workers_print_options(shared_envs, caplog, logged):
    def log():
        with np.printoptions(precision=2):
            logging.getLogger("simulator").warning(*logged)

    shared_envs.call("run", log)
    assert "[0.33]" in caplog.messages[0]


def test_a_record_for_the_trainers_handler_on_a_parent_logger_is_not_also_shown_bare(tmp_path):
    source = """
        import logging, safevec
        from tests.envs import Echo

        logging.getLogger("project").addHandler(logging.FileHandler("log"))
        with safevec.SafeVectorEnv([Echo], spares=0) as envs:
            envs.call("run", lambda: [logging.getLogger(name).warning(name) for name in ("project.env", "other.env")])
    """
    assert run_script(tmp_path, source).stderr == "other.env\n"
    assert (tmp_path / "log").read_text() == "project.env\n"


def test_a_filter_that_fails_in_the_trainer_is_shown_and_ends_no_run(shared_envs, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("picky"), "filters", [lambda record: record.args[0] > 2])
    assert shared_envs.call("run", lambda: logging.getLogger("picky").warning("nothing") or "done") == ("done",)
    assert "IndexError" in capsys.readouterr().err


@pytest.mark.posix  # On Windows, a file that a worker has open cannot be renamed.
def test_a_rotating_files_formatter_gets_the_records_own_objects_and_the_trainer_rotates(tmp_path):
    top_level = """
import fractions, logging.handlers

class Numerators(logging.Formatter):
    def format(self, record):
        return str(record.msg.numerator)

handler = logging.handlers.RotatingFileHandler("log", maxBytes=6, backupCount=5)
handler.setFormatter(Numerators())
handler.addFilter(lambda record: record.msg != 0)
log = logging.getLogger("world")
log.addHandler(handler)
"""
    probe = "[log.warning(each) for each in (fractions.Fraction(1234, 7), 0, 'has no numerator')]"
    _, errors = in_two_workers(tmp_path, top_level, probe)
    assert {path.name: path.read_text() for path in tmp_path.glob("log*")} == {"log": "1234\n", "log.1": "1234\n"}
    assert errors.count("--- Logging error ---") == 2


def test_a_files_filter_that_needs_the_main_block_runs_in_the_trainer(tmp_path):
    top_level = """
import logging
handler = logging.FileHandler("log", "w")
handler.addFilter(lambda record: record.msg in WANTED)
log = logging.getLogger("world")
log.addHandler(handler)
if __name__ == "__main__":
    WANTED = ["kept"]
"""
    in_two_workers(tmp_path, top_level, "(log.warning('kept'), log.warning('dropped'))")
    assert (tmp_path / "log").read_text().split() == ["kept"] * 2


@pytest.mark.parametrize("handler", ["FileHandler('log')", "handlers.RotatingFileHandler('log')"])
def test_an_environments_changes_to_its_modules_handler_hold(tmp_path, handler):
    world = f"""
        import logging.handlers
        log = logging.getLogger("world")
        log.setLevel(logging.DEBUG)
        handler = logging.{handler}
        handler.setLevel(logging.INFO)
        log.addHandler(handler)

        def change_and_log():
            log.debug("quiet")
            handler.setLevel(logging.DEBUG)
            log.debug("verbose")
            handler.setFormatter(logging.Formatter("rank-%(message)s"))
            handler.addFilter(lambda record: record.msg != "filtered")
            log.info("filtered")
            log.info("formatted")
            log.removeHandler(handler)
            log.info("removed")
    """
    write_modules(tmp_path, world=world)
    source = """
        import safevec, world
        from tests.envs import Echo

        with safevec.SafeVectorEnv([lambda: world and Echo()], spares=0) as envs:
            envs.call("run", world.change_and_log)
    """
    run_script(tmp_path, source)
    assert (tmp_path / "log").read_text().split() == ["verbose", "rank-formatted"]


KEEPING = """
import io, logging, logging.handlers

class Listing(logging.Handler):
    messages = ()

    def emit(self, record):
        self.messages += (record.getMessage(),)

class Writing(Listing):
    def __init__(self):
        super().__init__()
        self.file = open("log", "w")

class Saving(Listing):
    def close(self):
        pass
"""


@pytest.mark.parametrize(
    ("handler", "kept", "expected"),
    [
        ("Listing()", "HANDLER.messages", "1 0"),
        ("logging.StreamHandler(io.StringIO())", "HANDLER.stream.getvalue().split()", "1 0"),
        ("logging.handlers.BufferingHandler(10)", "HANDLER.buffer", "1 0"),
        ("Writing()", "HANDLER.messages", "0 1"),
        ("Saving()", "HANDLER.messages", "1 0"),
        ("logging.handlers.MemoryHandler(10)", "HANDLER.buffer", "1 0"),
    ],
)
def test_a_modules_handler_that_keeps_its_records_runs_where_the_environment_is(tmp_path, handler, kept, expected):
    world = (
        f"HANDLER = {handler}\nlog = logging.getLogger('world')\nlog.addHandler(HANDLER)\ncount = lambda: len({kept})"
    )
    write_modules(tmp_path, world=KEEPING + world)
    source = """
        import safevec, world
        from tests.envs import Echo

        with safevec.SafeVectorEnv([lambda: world and Echo()], spares=0) as envs:
            print(*envs.call("run", lambda: world.log.warning("diverged") or world.count()), end=" ")
        print(world.count())
    """
    assert run_script(tmp_path, source).stdout.strip() == expected


def test_the_scripts_handler_that_keeps_its_records_gets_them_in_the_trainer(tmp_path):
    write_modules(tmp_path, keeping=KEEPING)
    top_level = """
import atexit, logging, keeping
handler = keeping.Listing()
logging.getLogger("world").addHandler(handler)
atexit.register(lambda: print(*handler.messages))
"""
    outputs, _ = in_two_workers(tmp_path, top_level, "logging.getLogger('world').warning('diverged')")
    assert outputs[-1] == "diverged diverged"


@pytest.mark.parametrize(
    ("then", "in_its_own_log"), [("None", ["trouble"]), ("logging.root.setLevel('INFO')", ["news", "trouble"])]
)
def test_an_environments_quieter_basic_config_takes_nothing_from_the_main_blocks_log(tmp_path, then, in_its_own_log):
    source = f"""
        import logging, safevec
        from tests.envs import Echo

        def work():
            logging.basicConfig(filename="env.log", level="WARNING", format="%(message)s")
            {then}
            log = logging.getLogger("world")
            log.debug("detail")
            log.info("news")
            log.warning("trouble")

        if __name__ == "__main__":
            logging.basicConfig(filename="run.log", level="INFO", format="%(message)s")
            with safevec.SafeVectorEnv([Echo], spares=0) as envs:
                envs.call("run", work)
    """
    run_script(tmp_path, source)
    assert (tmp_path / "run.log").read_text().split() == ["news", "trouble"]
    assert (tmp_path / "env.log").read_text().split() == in_its_own_log
