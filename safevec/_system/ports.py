"""Leases ports across processes, so that no two environments on a machine are given the same one.

A lease is held apart from the port itself, which the simulator must bind, perhaps minutes later. The
system drops the lease when its holder dies.
"""

import errno
import itertools
import os
import socket
from collections.abc import Collection
from contextlib import ExitStack

from safevec._errors import SafeVecError
from safevec._system.host import portable

DEFAULT_BASE_PORT = 5005
LAST_PORT = 65535


def lease_ports(base: int, start: int, count: int, avoid: Collection[int] = ()) -> tuple[int, ExitStack]:
    """Lease ``count`` free ports in a row, looking from ``start`` up and then from ``base``.

    Return the first port, and the lease. Closing the lease releases them.
    """
    end = LAST_PORT - count + 2
    for first in itertools.chain(range(start, end), range(base, min(start, end))):
        with ExitStack() as lease:
            ports = range(first, first + count)
            if all(port not in avoid and _claim(port, lease) and _is_free(port) for port in ports):
                return first, lease.pop_all()
    raise SafeVecError(
        f"there is no free port left: {count} in a row are needed between {base} and {LAST_PORT}. "
        "Lower base_port, or end what is holding those ports."
    )


def _claim(port: int, lease: ExitStack) -> bool:
    if portable():
        return _claim_by_file(port, lease)
    # An abstract socket has no file, and the same reach as the port: one network namespace.
    claim = lease.enter_context(socket.socket(socket.AF_UNIX))
    try:
        claim.bind(f"\0safevec-port-{port}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _claim_by_file(port: int, lease: ExitStack) -> bool:
    import tempfile

    from filelock import FileLock, Timeout

    lock = FileLock(os.path.join(tempfile.gettempdir(), f"safevec-port-{port}.lock"), thread_local=False)
    try:
        lock.acquire(timeout=0)
    except (Timeout, PermissionError):
        return False
    lease.callback(lock.release)
    return True


def _is_free(port: int) -> bool:
    """Try to bind without SO_REUSEADDR, so that a port in TIME_WAIT counts as taken.

    Some simulators cannot bind one.
    """
    # Windows lets us bind to all addresses beside someone who has bound to loopback alone.
    addresses = [(socket.AF_INET, ""), (socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, ""), (socket.AF_INET6, "::1")]
    for address, kind in itertools.product(addresses, (socket.SOCK_STREAM, socket.SOCK_DGRAM)):
        try:
            with socket.socket(address[0], kind) as probe:
                probe.bind((address[1], port))
        except OSError as error:
            if address == addresses[0] or error.errno == errno.EADDRINUSE:  # IPv6 or loopback may be absent.
                return False
    return True
