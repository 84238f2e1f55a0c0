"""Probes of the installation. Each runs in a process of its own."""

import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress

from safevec._cli import native
from safevec._cli.findings import Finding
from safevec._cli.probing import Begin
from safevec._reports import hints
from safevec._system.host import available_memory, usable_cores

Findings = Iterator[Begin | Finding]
_PACKAGES = ("safevec", "numpy", "torch", "gymnasium", "stable-baselines3", "sb3-contrib", "gym", "shimmy", "ray")
_RIVALS = (
    ("opencv-python", "opencv-python-headless", "opencv-contrib-python"),
    ("pygame", "pygame-ce"),
)
_FILES_PER_WORKER = 3


def versions() -> Findings:
    """List the installed packages that matter, and check that they fit together."""
    yield Begin("versions")
    installed = {name: version for name in {*_PACKAGES, *sum(_RIVALS, ())} if (version := _version(name))}
    listed = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    yield Finding("versions", "ok", f"Python {platform.python_version()} on {platform.platform()}; {listed}")
    yield from bad_mixes(installed, _unmet_requirements(), conda=os.path.isdir(f"{sys.prefix}/conda-meta"))


def bad_mixes(installed: dict[str, str], unmet: list[str], conda: bool) -> Iterator[Finding]:
    """Yield a finding for each known conflict. ``unmet`` has the requirements that are not met."""

    def release(name: str) -> tuple[int, ...]:
        return tuple(int(part) for part in installed.get(name, "").split(".")[:2] if part.isdecimal())

    for problem in unmet:
        yield Finding("versions", "warning", problem, "Upgrade the two together; `pip check` lists all such pairs.")
    if release("numpy") >= (2,) and (0,) < release("torch") < (2, 3):
        yield Finding("versions", "broken", "torch before 2.3 cannot use numpy 2", "pip install -U torch")
    if "gym" in installed and "shimmy" not in installed:
        yield Finding("versions", "warning", "old `gym` environments need shimmy", "pip install 'shimmy>=2.0'")
    for rivals in _RIVALS:
        if len(both := [name for name in rivals if name in installed]) > 1:
            detail = f"{' and '.join(both)} overwrite each other's files"
            yield Finding("versions", "warning", detail, "Uninstall them all, and install one again.")
    if conda and len({_installer(name) for name in ("numpy", "torch") if name in installed}) > 1:
        yield Finding("versions", "warning", "of numpy and torch, one is conda's and one is pip's", hints.OPENMP)


def _version(name: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return None


def _installer(name: str) -> str:
    return (importlib.metadata.distribution(name).read_text("INSTALLER") or "").strip()


def _unmet_requirements() -> list[str]:
    from packaging.requirements import Requirement

    unmet = []
    for name in filter(_version, _PACKAGES):
        for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
            found = _version(requirement.name)
            applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
            if applies and found and not requirement.specifier.contains(found, prereleases=True):
                unmet.append(f"{name} needs {requirement.name}{requirement.specifier}, but {found} is installed")
    return unmet


def _train_once(device: str) -> None:
    import numpy as np
    import torch

    np.linalg.svd(np.ones((128, 128)) @ np.eye(128))  # A clash shows only when each runtime starts its threads.
    nn = torch.nn
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 30 * 30, 64)).to(device)
    nn.init.orthogonal_(network[3].weight)  # type: ignore[arg-type]
    optimizer = torch.optim.Adam(network.parameters())
    loss = network(torch.randn(64, 3, 32, 32, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    if not loss.isfinite().item():
        raise ArithmeticError("the loss is not finite")


def torch_on_cpu() -> Findings:
    """Train for one step, and look at the thread pools that this has loaded."""
    yield Begin("torch on the CPU")
    import threadpoolctl

    with suppress(ModuleNotFoundError):
        import stable_baselines3  # noqa: F401  (A learner loads all the libraries that this does.)

    _train_once("cpu")
    yield Finding("torch on the CPU", "ok", "forward, backward and an optimiser step")
    yield Begin("OpenMP and BLAS")
    pools = threadpoolctl.threadpool_info()
    listed = "\n".join(f"{pool['internal_api']} {pool['version'] or ''}: {pool['filepath']}" for pool in pools)
    if native.runtimes_clash([pool["filepath"] for pool in pools if pool["user_api"] == "openmp"]):
        yield Finding("OpenMP and BLAS", "broken", f"more than one OpenMP runtime:\n{listed}", hints.OPENMP)
    else:
        yield Finding("OpenMP and BLAS", "ok", listed or "none that threadpoolctl knows")


def torch_on_cuda() -> Findings:
    """Train for one step on the GPU, if there is one."""
    yield Begin("torch on CUDA")
    import torch

    if not torch.cuda.is_available():
        why = "this torch is a CPU build" if torch.version.cuda is None else "no device is visible"
        yield Finding("torch on CUDA", "skipped", why)
        return
    _train_once("cuda")
    yield Finding("torch on CUDA", "ok", f"forward and backward on {torch.cuda.get_device_name()}")


def offscreen_gl(backend: str) -> Findings:
    """Have MuJoCo render with no display."""
    yield Begin("off-screen GL")
    if importlib.util.find_spec("mujoco") is None:
        yield _gl_libraries()
        return
    os.environ["MUJOCO_GL"] = backend
    import mujoco

    model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>")
    with mujoco.Renderer(model, 32, 32) as renderer:
        renderer.update_scene(mujoco.MjData(model))
        renderer.render()
    yield Finding("off-screen GL", "ok", f"MuJoCo renders with MUJOCO_GL={backend}")


def _gl_libraries() -> Finding:
    import ctypes.util

    found = [name for name in ("EGL", "OSMesa") if ctypes.util.find_library(name)]
    detail = f"MuJoCo is not installed, so nothing was rendered. Libraries found: {', '.join(found) or 'none'}"
    return Finding("off-screen GL", "skipped", detail)


def limits() -> Findings:
    """Report the cores, the memory and the number of files that may be used."""
    yield Begin("limits")
    import psutil

    cores = usable_cores()
    yield Finding("cores", "ok", f"{cores} usable of {os.cpu_count()}; n_workers='auto' starts at most {cores}")
    free = min(psutil.virtual_memory().available, available_memory()) / 2**30
    if free < 1:
        yield Finding("memory", "warning", f"only {free:.1f} GiB can be used", "Pack with n_workers='auto'.")
    else:
        yield Finding("memory", "ok", f"{free:.1f} GiB can be used; the size of /dev/shm does not matter")
    if sys.platform != "win32":
        import resource

        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        detail = f"{files} may be open: enough for about {max(0, files - 32) // _FILES_PER_WORKER} workers"
        few = 0 <= files < 1024
        yield Finding("files", "warning" if few else "ok", detail, "ulimit -n 4096" if few else "")
