"""Whatever way a script makes a setting, its workers behave as a fork would, and nothing is done twice."""

import gzip
import random
import sqlite3

import numpy as np
import pytest

from safevec import SafeVectorEnv
from tests.envs import Echo
from tests.inheritance.support import in_two_workers
from tests.support import long, run_script, write_modules


def test_settings_hold_however_they_are_written(tmp_path):
    write_modules(tmp_path, simlib="A = B = C = 0")
    top_level = """
import multiprocessing, os, string, tempfile
import simlib
multiprocessing.set_start_method("spawn")
tempfile.tempdir = os.getcwd()
string.capwords = str.upper
for module in [simlib]:
    module.A = 1
alias = vars(simlib)
alias["B"] = 2
(lambda target: setattr(target, "C", 3))(simlib)
"""
    probe = "(tempfile.gettempdir() == os.getcwd(), string.capwords('ab'), simlib.A, simlib.B, simlib.C)"
    lines, _ = in_two_workers(tmp_path, top_level, probe)
    assert lines == ["(True, 'AB', 1, 2, 3)"] * 2


def test_the_rerun_repeats_no_program_query_or_exit_handler(tmp_path):
    write_modules(tmp_path, simlib="G = 0")
    top_level = """
import atexit, os, sqlite3, subprocess, sys
import simlib
simlib.G = 1
atexit.register(lambda: open("exits", "a").write("x"))
subprocess.call([sys.executable, "-c", "open('programs', 'a').write('x')"])
database = sqlite3.connect("results.db")
database.execute("drop table if exists results")
database.execute("create table results (value)")
database.execute("insert into results values (0)")
database.execute("select * from results").fetchall()
"""
    before = "database.execute('insert into results values (7)'); database.commit()"
    lines, _ = in_two_workers(tmp_path, top_level, "simlib.G", before)
    assert lines == ["1", "1"]
    assert [(tmp_path / name).read_text() for name in ("exits", "programs")] == ["x", "x"]
    database = sqlite3.connect(tmp_path / "results.db")
    assert database.execute("select * from results").fetchall() == [(0,), (7,)]
    database.close()


def test_archives_and_memory_maps_are_spared_and_a_refusal_that_is_caught_is_told(tmp_path):
    (tmp_path / "numbers").write_bytes(b"ab")
    top_level = """
import gzip, subprocess, sys
import numpy as np
log = gzip.open("log.gz", "wt")
numbers = np.memmap("numbers", mode="r+")
numbers[:] = 0
try:
    subprocess.check_call([sys.executable, "-c", ""])
    has_tool = True
except OSError:
    has_tool = False
"""
    _, errors = in_two_workers(
        tmp_path, top_level, "1", "log.write('kept'); log.close(); numbers[:] = 7; numbers.flush()"
    )
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"kept"
    assert (tmp_path / "numbers").read_bytes() == b"\7\7"
    assert "line 7: it starts another program, was refused that" in errors


@pytest.mark.parametrize(
    ("statement", "result"),
    [
        long("import torch; torch.save(torch.zeros(1), 'model.pt')", "model.pt"),
        pytest.param(
            "import cv2; cv2.VideoWriter('run.avi', cv2.VideoWriter_fourcc(*'MJPG'), 9, (8, 8)).release()",
            "run.avi",
            marks=pytest.mark.simulators,
        ),
    ],
)
def test_a_native_writer_does_not_overwrite_the_trainers_result(tmp_path, statement, result):
    write_result = f"pathlib.Path({result!r}).write_text('final')"
    in_two_workers(tmp_path, f"import pathlib\n{statement}", "1", before=write_result)
    assert (tmp_path / result).read_text() == "final"


def test_a_binary_file_that_stays_open_is_appended_to_or_else_there_is_a_warning(tmp_path):
    write_modules(tmp_path, simlib="STEPS = open('steps', 'ab', buffering=0)\nFRAMES = open('frames', 'wb')")
    top_level = "import random, simlib\nrandom.seed(0)\nsimlib.FRAMES.flush()"
    probe = "(simlib.STEPS.write(b'step '), simlib.FRAMES.write(b'frame '))"
    _, errors = in_two_workers(tmp_path, top_level, probe, "simlib.FRAMES.write(b'trainer'); simlib.FRAMES.close()")
    assert (tmp_path / "steps").read_bytes() == b"step step "
    assert (tmp_path / "frames").read_bytes() == b"trainer"
    assert errors.count("writes to frames is dropped") == 1


def test_a_thread_of_the_top_level_runs_only_in_the_trainer_and_that_is_told(tmp_path):
    top_level = """
import threading
threading.Thread(target=lambda: open(f"saved by {__name__}", "w").close()).start()
"""
    _, errors = in_two_workers(tmp_path, top_level, "1")
    assert [path.name for path in tmp_path.glob("saved by *")] == ["saved by __main__"]
    assert "line 3: it starts a thread" in errors


def test_a_name_from_the_top_level_is_the_trainers_and_a_seed_is_each_workers_own(tmp_path):
    top_level = """
import os, random, secrets
RUN = "run-" + secrets.token_hex()
os.makedirs(RUN, exist_ok=True)
seed = os.getpid()
random.seed(seed)
first_draw = random.random()
"""
    probe = "[__import__('__main__').first_draw == random.Random(os.getpid()).random()]"
    lines, _ = in_two_workers(tmp_path, top_level, probe)
    assert lines == ["[True]"] * 2
    assert len(list(tmp_path.glob("run-*"))) == 1


@pytest.mark.posix
def test_a_handler_for_an_environments_own_alarm_is_kept_and_the_scripts_alarm_is_not(tmp_path):
    top_level = """
import signal
signal.signal(signal.SIGALRM, lambda *_: print("rang", end=" ", flush=True))
signal.signal(signal.SIGHUP, lambda *_: open("saved", "w"))
signal.alarm(1000)
"""
    probe = "(signal.alarm(0), signal.raise_signal(signal.SIGALRM), signal.getsignal(signal.SIGHUP).__module__)"
    lines, _ = in_two_workers(tmp_path, top_level, probe)
    assert lines == ["rang (0, None, 'safevec._system.process.job_signals')"] * 2


def test_an_entry_point_in_the_script_is_the_reruns_and_the_main_blocks_change_gets_a_warning(tmp_path):
    source = """
        import random, time, gymnasium, safevec
        from tests.envs import Echo

        class Scaled(Echo):
            scale = 1

        STARTED = time.time()
        random.seed(0)
        gymnasium.register("Scaled-v0", entry_point="__main__:Scaled")
        if __name__ == "__main__":
            Scaled.scale = 7
            factories = [lambda: gymnasium.make("Scaled-v0")]
            with safevec.SafeVectorEnv(factories) as envs:
                print(*envs.get_attr("scale"))
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "1\n"
    assert "trainer's:\n  `__main__.Scaled.scale` is 7 here, and 1 there\nMake" in done.stderr
    assert "Register the class itself" in done.stderr


def test_functions_of_the_global_generators_follow_a_workers_seeds():
    uniform = random.uniform
    rand = np.random.rand

    def draw():
        random.seed(1)
        np.random.seed(2)
        return uniform(0, 1), rand()

    with SafeVectorEnv([Echo]) as envs:
        assert envs.call("run", draw) == ((random.Random(1).uniform(0, 1), np.random.RandomState(2).rand()),)


def test_a_print_that_the_top_level_has_wrapped_still_prints(tmp_path):
    top_level = "import builtins, functools\nbuiltins.print = functools.partial(print, flush=True)\nprint('start')"
    lines, _ = in_two_workers(tmp_path, top_level, "eval('print(123)')")
    assert lines == ["start", "123", "None", "123", "None"]


@pytest.mark.linux
def test_comparing_modules_reads_no_lazy_data(tmp_path):
    data = """
        import functools
        import numpy as np

        LEVELS = np.load("levels.npz")
        MAP = np.load("map.npy", mmap_mode="r")
        LEVELS.zip.open = None  # Reading any level would fail.

        @functools.cache
        def level(name):
            return name

        def resident_kilobytes_of_the_map():
            regions = open("/proc/self/smaps").read().partition("map.npy")[2]
            return int(regions.partition("Rss:")[2].split()[0])
    """
    write_modules(tmp_path, data=data)
    np.savez(tmp_path / "levels.npz", first=np.ones(9))
    np.save(tmp_path / "map.npy", np.ones(100_000))
    source = """
        import data, safevec
        from tests.envs import Echo

        data.level("first")
        with safevec.SafeVectorEnv([lambda: Echo(len(data.MAP))]) as envs:
            print(data.resident_kilobytes_of_the_map(), *envs.call("run", data.resident_kilobytes_of_the_map))
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "0 0\n"
    assert "Warning" not in done.stderr


def test_a_harmless_top_level_is_not_run_again_and_unchanged_values_get_no_warning(tmp_path):
    config = "import time\nfrom gymnasium import registry\nfrom os import environ\nSTARTED = time.time()"
    write_modules(tmp_path, heavy="", config=config)
    top_level = (
        "import logging, sys\nimport config, heavy\nlog = logging.getLogger(__name__)\nLIMIT = 3\nused = heavy\n"
    )
    lines, errors = in_two_workers(tmp_path, top_level, "'heavy' in sys.modules or not config.STARTED")
    assert lines == ["False"] * 2
    assert "Warning" not in errors


def test_modules_are_imported_in_the_scripts_order(tmp_path):
    write_modules(tmp_path, zfirst="import sys\nassert 'asecond' not in sys.modules\nX = 1", asecond="Y = 2")
    source = """
        import zfirst
        import asecond
        import safevec
        from tests.envs import Echo

        def make():
            return Echo(asecond.Y + zfirst.X)

        with safevec.SafeVectorEnv([make]) as envs:
            print(*envs.get_attr("length"))
    """
    assert run_script(tmp_path, source).stdout == "3\n"


@pytest.mark.parametrize("place", ["script", "module"])
def test_a_log_that_is_named_by_the_process_id_gets_that_processs_records(tmp_path, place):
    setup = "import logging, os\nLOG = f'{os.getpid()}.log'\nlogging.basicConfig(filename=LOG, format='%(process)d')\n"
    write_modules(tmp_path, simlib=setup if place == "module" else "")
    top_level = "import logging, simlib\n" + (setup if place == "script" else "")
    in_two_workers(tmp_path, top_level, "logging.warning('step')")
    logs = {path.stem: path.read_text() for path in tmp_path.glob("*.log") if path.read_text()}
    assert len(logs) == 3  # The trainer has logged the crashes.
    assert all(set(text.split()) == {pid} for pid, text in logs.items())


def test_a_crash_is_reported_though_logging_was_configured_from_a_dict(tmp_path):
    configure = "import logging.config; logging.config.dictConfig({'version': 1})"
    _, errors = in_two_workers(tmp_path, "", "1", before=configure)
    assert "environment 0 crashed" in errors


def test_a_crash_gets_a_warning_if_a_later_configuration_has_disabled_our_logger(tmp_path):
    configure = "import logging.config; logging.getLogger('safevec'); logging.config.dictConfig({'version': 1})"
    _, errors = in_two_workers(tmp_path, "", "1", before=configure)
    assert errors.count('the logger "safevec" is disabled') == 1


@pytest.mark.parametrize("hiding", ["class Args:\n    string = ''", "NAMES = [string for string in 'ab']"])
def test_a_name_in_an_inner_scope_does_not_hide_a_setting_in_the_module_of_that_name(tmp_path, hiding):
    top_level = f"import string\n{hiding}\nstring.Formatter.parse.__dict__.update(marked=True)"
    lines, _ = in_two_workers(tmp_path, top_level, "hasattr(string.Formatter.parse, 'marked')")
    assert lines == ["True"] * 2


def test_a_class_attribute_and_a_helpers_logger_give_no_warning(tmp_path):
    write_modules(
        tmp_path,
        config="DEFAULTS = {}\nimport logging\ndef setup_logger(name): return logging.getLogger(name)",
        agent="from config import setup_logger\nclass Agent:\n    log = setup_logger('agent')",
    )
    top_level = "from agent import Agent\nfrom config import DEFAULTS\nclass Settings:\n    params = DEFAULTS"
    _, errors = in_two_workers(tmp_path, top_level, "1", before="params = {}; params['agent'] = Agent")
    assert "Warning" not in errors


def test_a_subclass_in_the_script_is_found_by_a_module_that_looks_for_it(tmp_path):
    write_modules(
        tmp_path, tasks="class Term: ...\ndef terms(): return [each.__name__ for each in Term.__subclasses__()]"
    )
    lines, _ = in_two_workers(tmp_path, "import tasks\nclass Bonus(tasks.Term): ...", "tasks.terms()")
    assert lines == ["['Bonus']"] * 2


def test_an_environment_can_pickle_the_scripts_class_and_is_warned_of_a_name_that_it_lacks(tmp_path):
    top_level = """
import functools, pickle, sys
DIFFICULTY = 3
class State:
    @functools.cached_property
    def size(self):
        return 7
def look():
    return pickle.loads(pickle.dumps(State())).size, getattr(sys.modules["__main__"], "DIFFICULTY", 1)
"""
    lines, errors = in_two_workers(tmp_path, top_level, "look()", before="envs.call('run', lambda: look)")
    assert lines == ["(7, 1)"] * 2
    assert errors.count("an environment looks for") == 1
    assert "`DIFFICULTY` in the script" in errors


def test_fitting_a_modules_scaler_is_warned_of(tmp_path):
    scalers = "from gymnasium.wrappers.utils import RunningMeanStd\nFITTED, FRESH = RunningMeanStd(), RunningMeanStd()"
    write_modules(tmp_path, scalers=scalers)
    source = """
        import numpy as np, safevec, scalers
        from tests.envs import Echo
        scalers.FITTED.update(np.arange(5.0))
        safevec.SafeVectorEnv([lambda: (scalers, Echo())[1]]).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert "`scalers.FITTED` differs" in errors
    assert "FRESH" not in errors


def test_a_change_to_a_table_or_a_generator_is_warned_of_and_what_nobody_changed_is_not(tmp_path):
    market = """
        import numpy as np, pandas as pd
        from paths import SESSION
        PRICES, SAME = pd.DataFrame({"year": [2020, 2021]}), pd.DataFrame({"name": ["a"]})
        RNG, UNSEEDED = np.random.default_rng(0), np.random.default_rng()
        GAPS = pd.Series([1.0, np.nan, *range(5000)])
        NAMED = pd.Series([1], ['a'])
        def load():
            NAMED.index = ['b']
            GAPS.fillna(0, inplace=True)
            RNG.random()
            PRICES.query("year < 2021", inplace=True)
    """
    paths = "import os, uuid\nSESSION = uuid.uuid4().hex\ndef setup_dirs(name): os.makedirs(name)"
    write_modules(tmp_path, market=market, paths=paths)
    source = """
        import market, paths, safevec
        from tests.envs import Echo
        market.load()
        paths.setup_dirs("out")
        safevec.SafeVectorEnv([lambda: market and Echo()]).close()
    """
    warned = [line.strip() for line in run_script(tmp_path, source).stderr.splitlines() if line.startswith("  ")]
    assert warned[:-1] == [
        "`market.GAPS` differs",
        "`market.NAMED` differs",
        "`market.PRICES` differs",
        "`market.RNG` differs",
    ]


@pytest.mark.long
def test_a_networks_new_weights_or_mode_are_warned_of_and_its_random_start_is_not(tmp_path):
    write_modules(tmp_path, game="import torch\nOPPONENT, JUDGE, FRESH = (torch.nn.Linear(1, 1) for _ in range(3))")
    source = """
        import game, safevec
        from tests.envs import Echo
        game.OPPONENT.load_state_dict(game.FRESH.state_dict())
        game.JUDGE.eval()
        safevec.SafeVectorEnv([lambda: game and Echo()]).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert "`game.OPPONENT` differs" in errors
    assert "`game.JUDGE` differs" in errors
    assert "FRESH" not in errors


@pytest.mark.parametrize(("setting", "is_warned"), [("pass", False), ("string.commit = found", True)])
def test_a_function_that_only_asks_a_program_gives_the_trainers_answer_with_no_warning(tmp_path, setting, is_warned):
    top_level = f"""
import string, subprocess, sys
def git_hash():
    try:
        found = subprocess.check_output([sys.executable, "-c", "print(7, end='')"], text=True)
    except Exception:
        return "unknown"
    {setting}
    return found
COMMIT = git_hash()
"""
    lines, errors = in_two_workers(tmp_path, top_level, "sys.modules['__main__'].COMMIT")
    assert lines == ["7"] * 2
    assert ("cut short" in errors) is is_warned


def test_an_environment_finds_the_scripts_file_and_its_own_children_do_not_run_that(tmp_path):
    source = """
        import multiprocessing.spawn, os, sys, safevec
        from tests.envs import Echo

        def look():
            for_a_child = multiprocessing.spawn.get_preparation_data("child")
            return os.path.samefile(sys.modules["__main__"].__file__, sys.argv[0]), "init_main_from_path" in for_a_child

        with safevec.SafeVectorEnv([Echo]) as envs:
            print(*envs.call("run", look))
    """
    assert run_script(tmp_path, source).stdout == "(True, False)\n"
