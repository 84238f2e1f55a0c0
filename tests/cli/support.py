import json

from tests.support import run_python


def safevec(folder, *arguments, expect=0, **settings):
    return run_python(folder, "-m", "safevec", *arguments, expect=expect, **settings)


def findings(folder, *arguments, expect=0, **settings):
    report = json.loads(safevec(folder, "doctor", "--json", *arguments, expect=expect, **settings).stdout)
    assert report["broken"] == bool(expect)
    return {finding["check"]: finding for finding in report["findings"]}
