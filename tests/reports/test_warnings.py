"""A filter for all warnings does not hide safevec's, and a filter that names them does."""

import uuid
import warnings

import pytest

from safevec._warnings import warn
from tests.support import run_script, write_modules


@pytest.mark.parametrize(
    ("filters", "is_logged"),
    [
        ([], False),
        ([{}], True),
        ([{"category": UserWarning}], True),
        ([{"category": DeprecationWarning}], False),
        ([{"message": "another"}, {}], True),
        ([{"message": "a number"}, {}], False),
        ([{}, {"module": "safevec"}], False),
    ],
)
def test_a_warning_is_logged_once_if_only_a_blanket_filter_hides_it(caplog, filters, is_logged):
    text = f"a number may be wrong ({uuid.uuid4()})"
    with warnings.catch_warnings(record=True):
        warnings.resetwarnings()
        for arguments in filters:
            warnings.filterwarnings("ignore", **arguments)
        warn(text)
        warn(text)
    assert caplog.messages == ([f"safevec: {text}"] if is_logged else [])


def test_a_script_that_ignores_all_warnings_is_told_of_a_lost_setting(tmp_path):
    write_modules(tmp_path, config="SCALE = 1")
    source = """
        import warnings
        warnings.filterwarnings("ignore")
        import config, safevec
        from tests.envs import Echo
        config.SCALE = 2
        safevec.SafeVectorEnv([lambda: config and Echo()], spares=0).close()
    """
    assert run_script(tmp_path, source).stderr.startswith("safevec: workers do not see these settings")
