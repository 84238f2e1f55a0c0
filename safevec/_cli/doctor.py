"""``safevec doctor``: chooses the probes for an installation, an environment or a script, and shows the findings."""

import argparse
import importlib.util
import os
import sys
from functools import partial

from safevec._cli import env_probes, system_probes
from safevec._cli.findings import Finding, show
from safevec._cli.probing import run_probe
from safevec._cli.script_doctor import examine_script
from safevec._cli.target import Target
from safevec._errors import BadValueError
from safevec._reports import hints

_REINSTALL = "Reinstall numpy and torch from one source, in a new environment."
_SURVIVE = "The stack below shows where. Under SafeSubprocVecEnv such a crash costs one episode, not the run."


def run(arguments: argparse.Namespace) -> int:
    """Return 1 if something is broken, and otherwise 0."""
    if arguments.script is not None:
        if arguments.env or not arguments.script:
            raise BadValueError("use it so: safevec doctor [--json] --script train.py [its arguments]")
        findings = examine_script(arguments.script, keep_stdout_clean=arguments.json)
    elif arguments.env is not None:
        findings = _examine_env(Target(arguments.env), arguments.timeout)
    else:
        findings = _examine_system(arguments.timeout)
    return show(findings, arguments.json)


def _examine_system(timeout: float) -> list[Finding]:
    return [
        *run_probe(system_probes.versions, timeout, _REINSTALL),
        *_examine_torch(timeout),
        _examine_gl(timeout),
        *run_probe(system_probes.limits, timeout, ""),
    ]


def _examine_torch(timeout: float) -> list[Finding]:
    if importlib.util.find_spec("torch") is None:
        return [Finding("torch", "skipped", "it is not installed, and only the classes for SB3 need it")]
    return [
        *run_probe(system_probes.torch_on_cpu, timeout, _REINSTALL),
        *run_probe(system_probes.torch_on_cuda, timeout, "Install the torch build that matches the driver."),
    ]


def _examine_gl(timeout: float) -> Finding:
    chosen = os.environ.get("MUJOCO_GL")
    failures = []
    for backend in [chosen] if chosen else ["egl", "osmesa"] if sys.platform == "linux" else ["glfw"]:
        finding = run_probe(partial(system_probes.offscreen_gl, backend), timeout, hints.NO_DISPLAY)[-1]
        if finding.status != "broken":
            return finding
        failures.append(f"MUJOCO_GL={backend}: {finding.detail:.200}")
    fix = "To render with no display, install a GPU driver's EGL, or Mesa (Debian: libegl1 or libosmesa6)."
    return Finding("off-screen GL", "broken" if chosen else "warning", "\n".join(failures), fix)


def _examine_env(target: Target, timeout: float) -> list[Finding]:
    findings = run_probe(partial(env_probes.life_cycle, target), timeout, _SURVIVE)
    if any(finding.status == "broken" and finding.check in ("start", "build", "reset", "step") for finding in findings):
        return [*findings, Finding("the other checks", "skipped", "they need an environment that steps")]
    rendering = f"If it is the graphics driver: {hints.NO_DISPLAY} {_SURVIVE}"
    findings += run_probe(partial(env_probes.render, target), timeout, rendering)
    for probe in (env_probes.two_copies, env_probes.same_seed, env_probes.resume, env_probes.memory):
        findings += run_probe(partial(probe, target), timeout, _SURVIVE)
    return findings
