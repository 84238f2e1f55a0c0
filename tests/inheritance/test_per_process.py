"""What a script's top level sets for workers alone, or names by the process, is each worker's own."""

import pytest

from tests.inheritance.support import in_two_workers
from tests.support import run_script, write_modules


@pytest.mark.parametrize(
    "branch",
    [
        'if __name__ != "__main__":',
        'if __name__ == "__mp_main__":',
        'IS_MAIN = __name__ == "__main__"\nif not IS_MAIN:',
    ],
)
def test_variables_that_are_set_only_for_workers_win_over_the_trainers(tmp_path, branch):
    top_level = f"""
import os
os.environ.update(GPU="0", DISPLAY="0")
{branch}
    os.environ.update(GPU="none", LEVEL="new", OMP_NUM_THREADS="7")
    del os.environ["DISPLAY"]
LATER = 1
"""
    lines, _ = in_two_workers(tmp_path, top_level, "[*map(os.getenv, ['GPU', 'LEVEL', 'OMP_NUM_THREADS', 'DISPLAY'])]")
    assert lines == ["['none', 'new', '7', None]"] * 2


@pytest.mark.parametrize(
    "setting",
    [
        'logging.basicConfig(level=logging.INFO if __name__ == "__main__" else logging.ERROR)',
        'logging.basicConfig(level="INFO")\nif __name__ != "__main__":\n    logging.disable(logging.INFO)',
        'logging.basicConfig(level="INFO")\nif __name__ != "__main__":\n    logging.getLogger("sim").setLevel("ERROR")',
    ],
)
def test_a_log_level_that_is_set_only_for_workers_holds(tmp_path, setting):
    lines, _ = in_two_workers(tmp_path, f"import logging\n{setting}", "logging.getLogger('sim').isEnabledFor(20)")
    assert lines == ["False"] * 2


def test_a_log_that_is_opened_under_the_guards_else_gets_the_workers_records(tmp_path):
    source = """
        import logging
        if __name__ == "__main__":
            import safevec
            from tests.envs import Echo
            logging.basicConfig(filename="trainer.log")
            with safevec.SafeVectorEnv([Echo]) as envs:
                envs.call("run", lambda: logging.info("step"))
        else:
            logging.basicConfig(filename="workers.log", level=logging.INFO)
    """
    run_script(tmp_path, source)
    assert (tmp_path / "workers.log").read_text() == "INFO:root:step\n"


def test_a_name_with_the_time_and_the_process_id_is_each_workers_own(tmp_path):
    write_modules(tmp_path, config="import os\nclass Config:\n    pid = os.getpid()\n    path = f'{pid}.txt'")
    top_level = """
import os, sys, time
import config
PID = os.getpid()
OUT = f"{time.time_ns()}_{PID}"
sys.out = OUT
os.environ["TRACE"] = OUT
"""
    probe = "[name.endswith(f'_{os.getpid()}') for name in (sys.out, os.environ['TRACE'])]"
    lines, errors = in_two_workers(tmp_path, top_level, probe)
    assert lines == ["[True, True]"] * 2
    assert "Warning" not in errors


def test_a_folder_that_only_workers_search_gives_them_another_module_of_the_same_name(tmp_path):
    (tmp_path / "headless").mkdir()
    write_modules(tmp_path, display="KIND = 'window'")
    write_modules(tmp_path / "headless", display="KIND = 'none'")
    top_level = "import sys\nif __name__ != '__main__':\n    sys.path.insert(0, 'headless')\nimport display"
    lines, _ = in_two_workers(tmp_path, top_level, "display.KIND")
    assert lines == ["none"] * 2
