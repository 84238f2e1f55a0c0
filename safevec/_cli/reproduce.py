"""``safevec reproduce FILE``."""

import argparse
import math
import os
import traceback
from collections.abc import Iterable
from functools import partial

from safevec._cli.findings import Finding, show
from safevec._cli.probing import Begin, run_probe
from safevec._cli.reproduction import BUILD, reproduce
from safevec._errors import BadValueError
from safevec._reports import recording_file
from safevec._reports.report import harmless


def run(arguments: argparse.Namespace) -> int:
    content = recording_file.read(arguments.file)
    print(harmless(f"Recorded: environment {content.env}, during {content.phase}: {content.cause}"), flush=True)
    video = arguments.video and os.path.abspath(arguments.video)
    if video and os.path.exists(video):
        raise BadValueError(f"{arguments.video} exists already. Name a new file.")
    probe = partial(reproduce, os.path.abspath(arguments.file), video)
    if arguments.in_process:
        return _in_process(probe())
    start, step = (limit or math.inf for limit in content.timeouts)
    findings = run_probe(probe, start, "", lambda check: start if check == BUILD else step)
    fault = next((finding for finding in findings if finding.status == "broken"), None)
    if fault is not None and fault.check in ("start", BUILD) and content.phase not in ("start", "build"):
        raise BadValueError(harmless(f"the environment cannot be built here: {fault.detail}\n{fault.evidence}"))
    show(findings, as_json=False)
    print("The fault did not come again." if fault is None else f"The fault came again, at: {fault.check}.")
    return int(fault is not None)


def _in_process(items: Iterable[Begin | Finding]) -> int:
    """A signal ends this process, and an exception goes on up, for a debugger to catch."""
    import faulthandler

    faulthandler.enable()
    try:
        for item in items:
            if isinstance(item, Finding):
                print(harmless(f"{item.check}: {item.detail}"), flush=True)
    except BadValueError:
        traceback.print_exc()
        return 1
    print("The fault did not come again.")
    return 0
