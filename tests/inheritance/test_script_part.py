"""When safevec itself runs a script again, it runs only what the settings need, and harms no file."""

import textwrap

import pytest
from safevec._inheritance.script_part import choose_part

from tests.support import run_script, write_modules

IMPORTS = "import json, os, shutil, subprocess, simlib; import numpy as np; from pathlib import Path\n"


@pytest.mark.parametrize(
    "source",
    [
        "import torch #no\nshutil.rmtree('out') #no\nsimlib.G = 1\ntorch.save({}, 'x') #no\nprint(1) #no",
        "data = np.load('big.npy') #no\nlog = open('log', 'w') #no\nlog.write('a') #no\nnp.random.seed(0)",
        "cfg = {}\ncfg['g'] = 2\ncfg.update(a=1)\nother = {} #no\nsimlib.configure(cfg)",
        "sim = simlib.get()\nsim.gravity = 2\nsim.start()\nOUT = Path('out') #no\nOUT.mkdir() #no",
        "G = 2\ndef setup():\n    simlib.G = G\nsetup()\nsetup()",
        "def clean(): #no\n    shutil.rmtree('o')\nclean() #no",
        "def setup(table):\n    table['g'] = 1\nsetup({})\nsetup(simlib.TABLE)",
        "table = {}\ndef fill():\n    table['g'] = 1\nfill()\nsimlib.use(table)",
        "class Setup:\n    def apply(self):\n        simlib.G = 1\nSetup().apply()",
        "class Task(simlib.Task):\n    pass\nclass Note: #no\n    pass",
        "import decimal\ndecimal.getcontext().prec = 5",
        "import torch\ntorch.manual_seed(0)\nos.system('rm -r out') #no\nsubprocess.run(['true']) #no",
        "for name in 'ab':\n    simlib.add(name)\nif __name__ == '__main__': #no\n    simlib.G = 1",
        "from other import *\nsimlib.G = LEVEL",
    ],
)
def test_which_statements_run(source):
    lines = (IMPORTS + source).splitlines()
    part = choose_part(IMPORTS + source, "train.py", None, None)
    expected = {number for number, line in enumerate(lines, 1) if not line.startswith(" ") and "#no" not in line}
    assert {line for line, _ in part.needed} == expected


HARMS = """
    shutil.rmtree("out/tree")
    os.makedirs("out/tree")
    os.remove("out/removed")
    Path("out/unlinked").unlink()
    Path("out/written").write_text("")
    with open("out/opened", "w") as file:
        file.write("new")
    with open("out/updated", "r+") as file:
        file.truncate(0)
    with open("out/appended", "a") as file:
        file.write("again")
    os.close(os.open("out/low", os.O_WRONLY | os.O_TRUNC))
    os.truncate("out/cut", 0)
    os.rename("out/moved", "out/elsewhere")
    with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
        file.write(b"new")
    os.replace(file.name, "out/replaced")
    shutil.copy(__file__, "out/copied")
    np.save("out/array.npy", np.zeros(2))
    logging.basicConfig(filename="out/log", filemode="w")
"""
NAMES = "tree/deep removed unlinked written opened updated appended low cut moved replaced copied array.npy log"


def test_python_code_that_is_run_again_harms_no_file_and_its_settings_hold(tmp_path):
    write_modules(tmp_path, simlib="G = LOG = None", cleaner="import shutil; shutil.rmtree('out', ignore_errors=True)")
    source = f"""
import io, logging, os, pickle, shutil, tempfile
from pathlib import Path
import numpy as np
import cleaner, simlib, safevec
from tests.envs import Echo
from tests.support import kill_and_wait

class Note:
    pass

def fill():
    os.makedirs("out/tree", exist_ok=True)
    for name in {NAMES.split()} + ["raw", "kept open"]:
        Path("out", name).write_text("precious")

def setup():{HARMS}
    simlib.G, simlib.LOG = 1.6, open("out/kept open", "w", buffering=100)
    simlib.LOG.write("header")

def stubborn():
    io.FileIO("out/raw", "w").close()
    simlib.OTHER = 1

if __name__ == "__main__":
    fill()
setup()
stubborn()
os.system("echo ran>> runs")

if __name__ == "__main__":
    simlib.LOG.flush()
    logging.disable()
    with safevec.SafeVectorEnv([Echo], spares=1) as envs:
        fill()
        note = pickle.dumps(Note())
        for _ in range(2):
            kill_and_wait(envs.pids[0])
            print(*envs.call("run", lambda: (simlib.G, type(pickle.loads(note)).__name__))[0])
        envs.call("run", lambda: print(" later", file=simlib.LOG, end="", flush=True))
"""
    done = run_script(tmp_path, source)
    assert done.stdout == "1.6 Note\n" * 2 and (tmp_path / "runs").read_text() == "ran\n"
    contents = {
        path.relative_to(tmp_path / "out").as_posix(): path for path in (tmp_path / "out").rglob("*") if path.is_file()
    }
    expected = {**dict.fromkeys([*NAMES.split(), "raw", "elsewhere"], "precious"), "kept open": "precious later"}
    assert {name: path.read_text() for name, path in contents.items()} == expected
    assert done.stderr.count("was cut short in the workers") == 1 and "out/raw" in done.stderr


def test_rerun_main_true_is_literal_at_a_restart_too(tmp_path):
    source = textwrap.dedent("""
        import os, shutil, safevec
        from tests.envs import Echo

        shutil.rmtree("out", ignore_errors=True)
        if __name__ == "__main__":
            with safevec.SafeVectorEnv([Echo], rerun_main=True, spares=0) as envs:
                os.mkdir("out")
                envs.reset(), envs.step([Echo.CRASH])
    """)
    run_script(tmp_path, source)
    assert not (tmp_path / "out").exists()
