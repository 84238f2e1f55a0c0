"""A module that the script imports, and no environment does, counts as a part of the script's top level."""

import importlib
import re
import sys

import pytest

from safevec._inheritance.source.setting_finder import SettingFinder
from safevec._inheritance.source.users_modules import UsersModules
from tests.inheritance.support import in_two_workers
from tests.support import run_python, run_script, write_modules

TOOLS = """
import logging, string
def get_logger(name):
    logger = logging.getLogger(name)
    handler = logging.NullHandler()
    handler.setLevel(10)
    logger.addHandler(handler)
    return logger
def load(rows):
    table = dict(rows)
    table["a"] = 1
    table.update(b=2)
    return table
def patch():
    string.mark = 1
    return 1
TASKS = {}
def register(name):
    def add(cls):
        TASKS[name] = cls
        return cls
    return add
def timed(function):
    def wrapper():
        print("called")
        return function()
    return wrapper
if string:
    def patch_here():
        patch()
class Patching:
    def __init__(self):
        patch()
class Inheriting(Patching): ...
class Loader:
    @classmethod
    def load(cls):
        string.mark = 1
LOADER = Loader()
class Config:
    def __init__(self):
        self.size = 1
    def doubled(self):
        return 2 * self.size
CONFIG = Config()
def get_config():
    return CONFIG
class Table:
    def add(self, cls):
        self.last = cls
REWARDS = Table()
def make_table():
    rows = []
    def add(cls):
        rows.append(cls)
    return add
add_row = make_table()
class Meta(type): ...
"""


@pytest.fixture
def may_make_a_setting(tmp_path, monkeypatch):
    """Import some source as a module in a package of the user's, and judge it."""

    def judge(source):
        (tmp_path / "project").mkdir()
        imports = "import logging, os, string, sys\nimport numpy as np\nfrom . import tools\n"
        write_modules(tmp_path / "project", __init__="from .tools import patch", tools=TOOLS, helper=imports + source)
        monkeypatch.syspath_prepend(tmp_path)
        importlib.import_module("project.helper")
        return SettingFinder(UsersModules()).may_make_a_setting("project.helper")

    yield judge
    for name in ("project", "project.tools", "project.helper"):
        del sys.modules[name]
    vars(sys.modules["string"]).pop("mark", None)


@pytest.mark.parametrize(
    "source",
    [
        "for module in (string,):\n    module.mark = 1",
        "for name, module in {'a': string}.items():\n    pass\nfor module in [string]:\n    setattr(module, 'mark', 1)",
        "vars(string)['mark'] = 1",
        "vars(string).update(mark=1)",
        "sys.modules['string'].mark = 1",
        "import importlib\nfound = importlib.import_module('string')\nfound.mark = 1",
        "class Setup:\n    def apply(self):\n        string.mark = 1\nsetup = Setup()\nsetup.apply()",
        "class Setup:\n    @staticmethod\n    def apply():\n        string.mark = 1\nSetup.apply()",
        "logging.getLogger('unused').addFilter(bool)",
        "log = logging.getLogger('unused')\nlog.addFilter(bool)",
        "if False:\n    logging.TRACE = 5",
        "DONE = tools.patch()",
        "from project import patch\nDONE = patch()",
        "@tools.register('a')\nclass Task: ...",
        "TASK = tools.register('a')",
        "def add_to(owner):\n    return lambda function: setattr(owner, 'mark', 1)\n@add_to(string)\ndef mark(): ...",
        "@tools.REWARDS.add\nclass Task: ...",
        "@tools.add_row\nclass Task: ...",
        "CONFIG = tools.Inheriting()",
        "tools.get_config().size = 2",
        "class Config(tools.Patching): ...\nCONFIG = Config()",
        "class Config(tools.Patching): ...\nCONFIG = {'a': Config}['a']()",
        "def easy():\n    string.mark = 1\nPRESETS = {'a': easy}\nPRESETS['a']()",
        "def easy():\n    string.mark = 1\nPRESETS = {'a': easy}\nchosen = PRESETS.get('a')\nDONE = chosen()",
        "def easy():\n    string.mark = 1\nfor hook in [easy]:\n    hook()",
        "CONFIG = tools.Loader.load()",
        "CONFIG = tools.LOADER.load()",
        "import importlib\nPLUGINS = [importlib.import_module(name) for name in ['string']]",
        "sys.stdout = sys.stdout",
        "tools.load = tools.timed",
        "DONE = tools.patch_here()",
        "PROJECTION = np.random.randn(2)",
        "from stable_baselines3.common.monitor import Monitor\nMonitor.step = Monitor.step",
        "class Task(metaclass=tools.Meta): ...",
        "if os.getpid() == 1:\n    os.environ['FIRST'] = ''",
    ],
)
def test_a_setting_is_found_however_it_is_written(may_make_a_setting, source):
    assert may_make_a_setting(source)


@pytest.mark.parametrize(
    "source",
    [
        "LOG = tools.get_logger('unused')\nLOG.info('loaded')",
        "LOG = logging.getLogger('unused')\nLOG.setLevel(0)\nLOG.propagate = True",
        "TABLE = tools.load([])",
        "tools.load([])",
        "SIZE = tools.CONFIG.doubled()",
        "PROJECTION = np.random.default_rng(0).normal(size=2)",
        "@tools.timed\ndef train(): ...",
        "CONFIG = tools.Config()\nCONFIG.size = 2",
        "DATA = np.zeros(3)\nDATA[0] = 1\nDATA.sort()",
        "with open(__file__) as file:\n    LINES = file.readlines()\nLINES.append('')",
        "class Config:\n    def __init__(self):\n        self.size = np.ones(2)\nCONFIG = Config()\nCONFIG.size = 3",
        "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--size')",
        "def easy():\n    string.mark = 1\nPRESETS = {'a': easy}",
        "def size():\n    return 1\nSIZES = {'a': size}\nSIZE = SIZES['a']()",
        "def seed_by_process():\n    np.random.seed(os.getpid())",
    ],
)
def test_a_module_that_only_makes_its_own_data_is_not_run_in_workers(may_make_a_setting, source):
    assert not may_make_a_setting(source)


@pytest.mark.parametrize("script_setting", ["", "string.other = 1"], ids=["alone", "with the script"])
def test_a_helpers_setting_holds_and_its_programs_and_databases_are_not_repeated(tmp_path, script_setting):
    utils = """
        "The docstring."
        import os, sqlite3, string, subprocess, sys
        subprocess.call([sys.executable, "-c", "open('programs', 'a').write('x')"])
        VERSION = subprocess.check_output([sys.executable, "-c", "print(7, end='')"], text=True)
        database = sqlite3.dbapi2.connect("results.db")
        string.rows = database.execute("select 1").fetchall()
        "This is no docstring."
        for module in [string]:
            module.version = VERSION
        print("loaded")
    """
    write_modules(tmp_path, utils=utils, middle="from utils import VERSION")
    top_level = f"import string, sys\nfrom middle import VERSION\n{script_setting}"
    lines, errors = in_two_workers(tmp_path, top_level, "(string.version, 'utils' in sys.modules)", before="VERSION")
    assert lines == ["loaded", "('7', False)", "('7', False)"]
    assert (tmp_path / "programs").read_text() == "x"
    assert errors.count("cut short") == 1
    assert "utils.py again" in errors
    assert "there:\n  line 6: it opens a database" in errors
    assert "line 7: it raised NameError" in errors


def test_a_module_that_an_environment_imports_is_run_whole(tmp_path):
    whole = "import sqlite3, string\nstring.mark = 1\nDATABASE = sqlite3.dbapi2.connect('levels.db')"
    write_modules(tmp_path, named=whole, late=whole)
    source = """
        import late, named, string
        string.other = 1

        def make():
            import late
            from tests.envs import Echo
            return Echo(len([late.DATABASE, named.DATABASE]))

        if __name__ == "__main__":
            import safevec
            with safevec.SafeVectorEnv([make]) as envs:
                print(*envs.get_attr("length"))
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "2\n"
    assert done.stderr == ""


def test_a_helper_that_is_imported_by_its_name_after_all_is_whole_and_has_run_once(tmp_path):
    levels = """
        import sqlite3, string, uuid
        string.runs = getattr(string, "runs", 0) + 1
        DATABASE = sqlite3.dbapi2.connect("levels.db")
        SESSION = uuid.uuid4().hex
        DIFFICULTY = 1
    """
    write_modules(tmp_path, levels=levels)
    top_level = """
import importlib, levels, string
levels.DIFFICULTY = 3
def look():
    late = importlib.import_module("levels")
    row = late.DATABASE.execute("select 7").fetchone()
    return row, string.runs, late.DIFFICULTY, late.SESSION == TRAINERS_SESSION
"""
    lines, _ = in_two_workers(tmp_path, top_level, "look()", before="TRAINERS_SESSION = levels.SESSION")
    assert lines == ["((7,), 1, 3, False)"] * 2


@pytest.mark.parametrize("entry_point", ["'project.world:make'", "late"])
def test_a_module_is_no_helper_if_an_environment_that_the_trainer_never_imports_needs_it(tmp_path, entry_point):
    (tmp_path / "project").mkdir()
    utils = "import os, string, sqlite3\nstring.mark = 1\nDATABASE = sqlite3.dbapi2.connect('a')\nDATABASE.commit()"
    world = "from tests.envs import Echo\nfrom . import utils\ndef make(): return Echo()"
    write_modules(tmp_path / "project", __init__="", utils=utils, world=world)
    source = f"""
        import gymnasium, safevec
        from project import utils

        def late():
            from project.world import make
            return make()

        if __name__ == "__main__":
            gymnasium.register("World-v0", {entry_point})
            safevec.SafeVectorEnv([lambda: gymnasium.make("World-v0")]).close()
    """
    assert run_script(tmp_path, source).stderr == ""


def test_an_environments_module_that_would_delete_data_at_a_restart_gets_a_warning(tmp_path):
    results = """
        import sqlite3
        DATABASE = sqlite3.connect("results.db")
        DATABASE.execute("DROP TABLE IF EXISTS results")
        print("rm is a reward machine")
        def clear():
            DATABASE.execute("DELETE FROM results")
    """
    write_modules(tmp_path, results=results, scratch=results.replace("results.db", ":memory:"))
    source = """
        import results, scratch, safevec
        from tests.envs import Echo
        safevec.SafeVectorEnv([lambda: results and scratch and Echo()]).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert errors.count("this deletes data") == 1
    assert "results, line 4" in errors


def test_an_environments_module_that_puts_back_a_variable_gets_a_warning(tmp_path):
    world = """import os
os.environ["GPU"] = "0"
os.environ["SAME"] = "1"
os.environ["RENDERER"] = "glfw"
if os.sep:
    os.environ["RENDERER"] = "egl"
"""
    write_modules(tmp_path, world=world)
    source = """
        import os, safevec, world
        from tests.envs import Echo
        os.environ["GPU"] = "3"
        safevec.SafeVectorEnv([lambda: world and Echo()]).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert "world, line 2: this sets GPU" in errors
    assert "SAME" not in errors


def test_a_patch_in_a_function_that_the_main_block_calls_gets_a_warning(tmp_path):
    write_modules(
        tmp_path, utils="import string\ndef patch():\n    string.mark = 7\ndef never():\n    string.other = 1"
    )
    source = """
        import safevec, utils
        from tests.envs import Echo
        if __name__ == "__main__":
            utils.patch()
            safevec.SafeVectorEnv([Echo]).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert "utils, line 3: `string.mark` changes an imported module" in errors
    assert "string.other" not in errors


def test_a_change_to_a_librarys_dict_or_list_in_the_main_block_gets_a_warning(tmp_path):
    source = """
        import mimetypes, os, sys, safevec
        from gymnasium.envs.classic_control import CartPoleEnv
        from tests.envs import Echo
        if __name__ == "__main__":
            CartPoleEnv.metadata.update(render_fps=5)
            mimetypes.knownfiles.append("mine")
            sys.path.append("carried")
            os.environ.update(CARRIED="1")
            safevec.SafeVectorEnv([Echo]).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert "`CartPoleEnv.metadata.update(...)` changes an imported module" in errors
    assert "`mimetypes.knownfiles.append(...)` changes" in errors
    assert errors.count("changes an imported module") == 2


def test_an_unused_name_beside_a_used_one_does_not_bring_its_module_into_workers(tmp_path):
    write_modules(tmp_path, agent="class Net: ...\nclass Buffer: ...")
    lines, _ = in_two_workers(tmp_path, "import sys\nfrom agent import Buffer, Net", "'agent' in sys.modules", "Net")
    assert lines == ["False"] * 2


@pytest.mark.parametrize("number", ["time.time_ns()", "len(os.listdir())"])
def test_a_helpers_folder_and_its_answer_from_a_program_are_the_trainers(tmp_path, number):
    utils = f"""
        import os, string, subprocess, sys, time
        def name_the_run():
            return "run-" + str({number})
        RUN = name_the_run()
        os.makedirs(RUN)
        try:
            COMMIT = subprocess.check_output([sys.executable, "-c", "print(7, end='')"], text=True)
        except Exception:
            COMMIT = "unknown"
        string.commit = COMMIT
    """
    write_modules(tmp_path, utils=utils)
    lines, errors = in_two_workers(tmp_path, "import string, utils", "string.commit", before="utils.RUN")
    assert lines == ["7"] * 2
    assert len(list(tmp_path.glob("run-*"))) == 1
    assert "Warning" not in errors


@pytest.mark.parametrize(
    "first", ["from common import make", "from project import make", "import world\nimport common"]
)
def test_a_setting_that_a_module_makes_before_it_imports_the_environment_comes_before_it(tmp_path, first):
    (tmp_path / "project").mkdir()
    world = (
        "import string\nfrom tests.envs import Echo\nMARK = getattr(string, 'mark', 1)\ndef make(): return Echo(MARK)"
    )
    common = "import string\nstring.mark = 7\nfrom world import make"
    write_modules(tmp_path, world=world, common=common)
    write_modules(tmp_path / "project", __init__=common)
    source = f"""{first}
from world import MARK, make
if __name__ == "__main__":
    import safevec
    with safevec.SafeVectorEnv([make]) as envs:
        print(MARK, *envs.get_attr("length"))
"""
    assert run_script(tmp_path, source).stdout == ("1 1\n" if first.startswith("import world") else "7 7\n")


def test_a_patch_in_a_module_that_only_the_main_block_imports_gets_a_warning(tmp_path):
    write_modules(tmp_path, utils="import string\nstring.mark = 7\nSEED = 1")
    source = """
        def main():
            import safevec
            from tests.envs import Echo
            from utils import SEED
            safevec.SafeVectorEnv([Echo], seed=SEED).close()

        if __name__ == "__main__":
            main()
    """
    assert "utils, line 2: `string.mark` changes an imported module" in run_script(tmp_path, source).stderr


@pytest.mark.parametrize("importing", ["import utils", "utils = importlib.import_module('utils')"])
def test_a_helpers_setting_holds_though_the_script_has_no_guard(tmp_path, importing):
    write_modules(tmp_path, utils="import string\nstring.mark = 7\nSEED = 1")
    source = f"""
        import importlib, string, safevec
        from tests.envs import Echo
        {importing}
        with safevec.SafeVectorEnv([Echo], seed=utils.SEED) as envs:
            print(*envs.call("run", lambda: string.mark))
    """
    assert run_script(tmp_path, source).stdout == "7\n"


def test_a_setting_in_the_package_of_a_script_that_is_run_as_a_module_holds(tmp_path):
    (tmp_path / "project").mkdir()
    train = """
        import string, safevec
        from tests.envs import Echo
        if __name__ == "__main__":
            with safevec.SafeVectorEnv([Echo]) as envs:
                print(*envs.call("run", lambda: string.mark))
    """
    write_modules(tmp_path / "project", __init__="import string\nstring.mark = 7", train=train)
    assert run_python(tmp_path, "-m", "project.train").stdout == "7\n"


def test_a_module_that_makes_the_environments_as_it_is_imported_is_not_run_again(tmp_path):
    job = "import random, safevec, tests.envs\nrandom.seed(0)\nsafevec.SafeVectorEnv([tests.envs.Echo]).close()"
    write_modules(tmp_path, job=job)
    assert run_script(tmp_path, "import job").stderr == ""


@pytest.mark.parametrize(
    "top_level",
    [
        "import hides_the_gpu\nhides_the_gpu",
        "import hides_the_gpu\nsys.other = 1",
        "from roles import is_worker\nif is_worker():\n    os.environ['GPU'] = 'none'",
        "import roles\nif roles.IS_WORKER:\n    os.environ['GPU'] = 'none'",
        "from roles import hide\nhide()",
    ],
)
def test_a_test_for_the_process_is_seen_in_a_function_or_a_helper(tmp_path, top_level):
    roles = """
        import multiprocessing, os
        os.environ["GPU"] = "0"
        def is_worker():
            return multiprocessing.current_process().name != "MainProcess"
        def hide():
            if is_worker():
                os.environ["GPU"] = "none"
        IS_WORKER = is_worker()
    """
    write_modules(tmp_path, roles=roles, hides_the_gpu="import roles\nroles.hide()")
    lines, _ = in_two_workers(tmp_path, f"import os, sys\n{top_level}", "os.environ['GPU']")
    assert lines == ["none"] * 2


def test_a_helper_module_is_imported_if_it_makes_a_setting_though_only_the_main_block_uses_it(tmp_path):
    write_modules(
        tmp_path,
        utils="import seeding\ndef report(): ...",
        seeding="import random, string\nrandom.seed(42)\nstring.capwords = str.upper",
        dataset="import json\nROWS = sorted(json.JSONDecoder().decode('[1]'))",
    )
    top_level = "import random, string, sys\nfrom dataset import ROWS\nfrom utils import report"
    probe = "(string.capwords('ab'), 'dataset' in sys.modules, random.random() == random.Random(42).random())"
    lines, _ = in_two_workers(tmp_path, top_level, probe, before="report(), ROWS")
    assert lines == ["('AB', False, True)", "('AB', False, False)"]  # A restart brings a new seed.


def test_any_call_that_a_helper_module_makes_for_its_effect_holds_in_workers(tmp_path):
    write_modules(
        tmp_path,
        utils="import warnings\nwarnings.filterwarnings('error', 'overflow')\nSEED = 1",
        cleaning="import os\nos.system('echo cleaned')\nFOLDER = 'out'",
    )
    top_level = "import warnings\nfrom cleaning import FOLDER\nfrom utils import SEED"
    probe = "any(each[1] and each[1].pattern == 'overflow' for each in warnings.filters if each[0] == 'error')"
    lines, _ = in_two_workers(tmp_path, top_level, probe, before="SEED, FOLDER")
    assert lines == ["cleaned", "True", "True"]


def test_a_helper_modules_subclass_shim_and_log_method_reach_the_workers(tmp_path):
    write_modules(
        tmp_path,
        tasks="class Task: ...\ndef count(): return len(Task.__subclasses__())",
        walking="import tasks\nclass Walk(tasks.Task): ...",
        shim="import string\nif not hasattr(string, 'old'):\n    string.old = 1\nSEED = 1",
        tracing="import logging\nlogging.Logger.trace = logging.Logger.debug\nLEVEL = 5",
    )
    top_level = "import logging, string, shim, tasks, tracing, walking"
    probe = "(tasks.count(), string.old, hasattr(logging.root, 'trace'))"
    lines, _ = in_two_workers(tmp_path, top_level, probe, before="shim.SEED, tracing.LEVEL, walking.Walk")
    assert lines == ["(1, 1, True)"] * 2


def test_a_helper_module_does_not_undo_later_variables_or_the_working_directory(tmp_path):
    (tmp_path / "run").mkdir()
    utils = """
import os, random
os.environ["GPU"] = os.environ["LEVEL"] = "helper"
os.chdir(os.path.dirname(os.path.abspath(__file__)))
class Config:
    random.seed(42)
"""
    write_modules(tmp_path, utils=utils)
    source = """
        import os, sys
        from utils import Config
        if __name__ == "__main__":
            import safevec
            from tests.envs import Echo
            os.environ["LEVEL"] = Config.__name__
            os.chdir("run")
            with safevec.SafeVectorEnv([Echo], env_vars=lambda index: {"GPU": "own"}) as envs:
                print(*envs.call("run", lambda: "utils" in sys.modules))
                print(*envs.call("run", lambda: (os.environ["GPU"], os.environ["LEVEL"], os.getcwd()[-3:])))
    """
    assert run_script(tmp_path, source).stdout.splitlines() == ["True", "('own', 'Config', 'run')"]


@pytest.mark.posix
@pytest.mark.parametrize(
    "locking",
    [
        "LOCK = filelock.FileLock('run.lock')\nLOCK.acquire()",
        "LOCK = open('run.lock', 'r+')\nfcntl.lockf(LOCK, fcntl.LOCK_EX)",
    ],
    ids=["filelock", "lockf"],
)
def test_a_lock_that_the_trainer_holds_does_not_stop_a_workers_start(tmp_path, locking):
    (tmp_path / "run.lock").touch()
    write_modules(tmp_path, utils=f"import fcntl, filelock, string\n{locking}\nstring.mark = 1")
    lines, errors = in_two_workers(tmp_path, "import string, utils", "string.mark")
    assert lines == ["1", "1"]
    assert "cut short" not in errors


@pytest.mark.posix
def test_a_lock_that_the_trainer_has_given_back_is_real_in_a_worker(tmp_path):
    utils = """
        import fcntl, string
        with open("data.lock") as first, open("data.lock") as second:
            fcntl.flock(first, fcntl.LOCK_EX)
            try:
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
                string.is_locked = False
            except BlockingIOError:
                string.is_locked = True
    """
    (tmp_path / "data.lock").touch()
    write_modules(tmp_path, utils=utils)
    lines, _ = in_two_workers(tmp_path, "import string, utils", "string.is_locked")
    assert lines == ["True", "True"]


@pytest.mark.parametrize(("world", "is_warned"), [("", False), ("import pandas", True)])
def test_an_option_for_display_is_warned_of_only_if_the_environments_use_its_library(tmp_path, world, is_warned):
    write_modules(tmp_path, world=world)
    source = """
        import pandas as pd, safevec, world
        from tests.envs import Echo
        pd.set_option("display.width", 200)
        safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
    """
    assert ("`pd.set_option(...)`" in run_script(tmp_path, source).stderr) is is_warned


def test_an_environments_module_that_empties_a_log_gets_a_warning(tmp_path):
    world = """import logging, os
logging.basicConfig(filename="train.log", filemode="w")
RESULTS = open("results.csv", "w")
SCORES = open("scores.csv", mode="w")
APPENDED = open("appended.csv", "a")
OWN = open(f"{os.getpid()}.csv", "w")
QUIET = open(os.devnull, "w")
with open("scene.xml", "w") as scene: pass
"""
    write_modules(tmp_path, world=world)
    source = """
        import safevec, world
        from tests.envs import Echo
        safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
    """
    assert re.findall(r"world, line (\d): this empties a log", run_script(tmp_path, source).stderr) == ["3", "4"]


@pytest.mark.parametrize(
    ("exit_code", "is_warned"),
    [
        ("@atexit.register\ndef finish(): open('results', 'w').write('1')", True),
        ("def finish(): open('results', 'w').write('1')\natexit.register(finish)", True),
        ("atexit.register(shutil.rmtree, 'scratch', True)", True),
        ("class Tracker:\n    def __del__(self): self.save()\n    def save(self): ...\nTRACKER = Tracker()", True),
        ("class Tracker:\n    def __del__(self): self.save()", False),
        ("import weakref\nweakref.finalize(shutil, shutil.rmtree, 'scratch', True)", True),
        ("atexit.register(print)", False),
        ("FOLDER = tempfile.mkdtemp()\natexit.register(shutil.rmtree, FOLDER)", False),
    ],
)
def test_an_environments_module_that_changes_files_at_the_exit_gets_a_warning(tmp_path, exit_code, is_warned):
    write_modules(tmp_path, world=f"import atexit, shutil, tempfile\n{exit_code}")
    source = """
        import safevec, world
        from tests.envs import Echo
        safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
    """
    assert ("saves or deletes files at the exit" in run_script(tmp_path, source).stderr) is is_warned


UNDONE = {
    "numpy's print options": ("np.set_printoptions(precision=2)", "np.set_printoptions(precision=8)"),
    "decimal's context": ("decimal.setcontext(decimal.Context(2))", "decimal.setcontext(decimal.Context(28))"),
    "a filter that ignores all warnings": ("warnings.simplefilter('ignore')", "warnings.resetwarnings()"),
    "CartPoleEnv.step` differs": (
        "patch = mock.patch.object(CartPoleEnv, 'step', lambda: 0); patch.start()",
        "patch.stop()",
    ),
}


@pytest.mark.parametrize("is_undone", [True, False])
def test_a_helpers_setting_that_the_script_has_undone_gets_a_warning(tmp_path, is_undone):
    imports = """
import decimal, warnings
from unittest import mock
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
"""
    settings = "\n".join(setting for setting, _ in UNDONE.values())
    undoings = "; ".join(undoing for _, undoing in UNDONE.values())
    write_modules(tmp_path, utils=f"{imports}{settings}\ndef undo(): {undoings}\n")
    source = f"""
        import gymnasium, safevec, utils

        if {is_undone}:
            utils.undo()
        safevec.SafeVectorEnv([lambda: gymnasium.make("CartPole-v1")], spares=0).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert [name for name in UNDONE if name in errors] == (list(UNDONE) if is_undone else [])
