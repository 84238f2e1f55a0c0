"""The connection to Ray, and what the cluster has to offer."""

import math
from collections.abc import Mapping
from typing import Any

from safevec._errors import SafeVecError
from safevec._options import Options

SHIP_MODULES = (
    "Install it on every node, or ship it with ray.init(runtime_env={'working_dir': '.'}) (or 'py_modules', or 'pip')."
)
_users = 0
_started_here = False


class _RayMissingError(SafeVecError, ImportError):
    """Ray is not installed."""

    pass


def connect() -> Any:
    """Return the ``ray`` module, connected. The user's own ``ray.init`` is used if there was one."""
    global _started_here
    try:
        import ray
    except ImportError as error:
        raise _RayMissingError("backend='ray' needs Ray: pip install 'safevec[ray]'") from error
    if not ray.is_initialized():
        ray.init()
        _started_here = True
    return ray


def acquire() -> Any:
    """Connect, and count one more user."""
    global _users
    ray = connect()
    _users += 1
    return ray


def release(ray: Any) -> None:
    """Count one user less. After the last, shut Ray down if it was we who started it."""
    global _users, _started_here
    _users -= 1
    if _started_here and not _users:
        _started_here = False
        ray.shutdown()


def live_nodes(ray: Any) -> list[dict[str, Any]]:
    """Return Ray's description of each node that is alive."""
    return [node for node in ray.nodes() if node["Alive"]]


def capacity(options: Options) -> int:
    """Return how many workers fit on the cluster."""
    return max(1, _room(live_nodes(connect()), _needs(options.resources)))


def shortfall(ray: Any, resources: Mapping[str, float] | None, workers: int) -> str:
    """Return the text of the error for a cluster that has no room."""
    needs = _needs(resources)
    total = ray.cluster_resources()
    free = ray.available_resources()
    short = [name for name, amount in needs.items() if free.get(name, 0) < amount] or list(needs)
    facts = "; ".join(
        f"{name}: {workers} x {needs[name]:g} needed, {total.get(name, 0):g} in all, {free.get(name, 0):g} free"
        for name in short
    )
    return (
        f"no node of the Ray cluster had room for a worker within start_timeout ({facts}). "
        "Add nodes, or lower resources or n_workers."
    )


def _needs(resources: Mapping[str, float] | None) -> dict[str, float]:
    return {name: amount for name, amount in (resources or {}).items() if amount} or {"CPU": 1}


def _room(nodes: list[dict[str, Any]], needs: dict[str, float]) -> int:
    fits = (min(node["Resources"].get(name, 0) / amount for name, amount in needs.items()) for node in nodes)
    return sum(math.floor(fit + 1e-9) for fit in fits)
