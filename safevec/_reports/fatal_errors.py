"""Exceptions after which a process cannot go on: its simulator is gone, or its GPU context is spoilt.

They are matched by name, so that no library is ever imported here.
"""

import re
import sys

_BY_NAME = frozenset(
    {
        "UnityCommunicationException",
        "UnityCommunicatorStoppedException",
        "UnityEnvironmentException",
        "UnityTimeOutException",
        "UnityWorkerInUseException",
        "ViZDoomErrorException",
        "ViZDoomIsNotRunningException",
        "ViZDoomUnexpectedExitException",
        "FatalTraCIError",
    }
)
_BY_PACKAGE = {
    "builtins": {"ConnectionError", "TimeoutError", "EOFError"},
    "asyncio": {"TimeoutError"},  # This is a class of its own in Python 3.10.
    "grpc": {"RpcError"},
    "http": {"IncompleteRead"},
    "httpx": {"NetworkError", "TimeoutException", "RemoteProtocolError"},
    "msgpackrpc": {"TimeoutError", "TransportError"},
    "py4j": {"Py4JNetworkError"},
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError"},
    "safevec": {"NaNError"},
    "urllib3": {"TimeoutError", "ProtocolError"},
    "vizdoom": {"MessageQueueException", "SharedMemoryException"},
    "websocket": {"WebSocketConnectionClosedException", "WebSocketTimeoutException"},
    "websockets": {"ConnectionClosed"},
    "zmq": {"Again"},  # Its sockets never see a death, but only a time-out.
}
# These types are also raised for ordinary mistakes.
_BY_TEXT = {
    # On Windows, ctypes catches what is a segfault elsewhere. The memory may be just as spoilt.
    "builtins.OSError": re.compile(
        r"^exception: (access violation|stack overflow|privileged|integer divide|datatype)"
        r"|Windows Error 0x(e06d7363|c000001d)"
    ),
    "pybullet.error": re.compile("Not connected"),
    # With no trace after it, this means that Py4J got no answer at all.
    "py4j.protocol.Py4JError": re.compile(r"^An error occurred while calling \S+\Z"),
}
# The errors after which CUDA refuses all further work, in the words of its runtime and of its driver.
_SPOILT_CONTEXT = re.compile(
    r"device-side assert triggered|illegal (memory access|instruction)|misaligned address|unspecified launch failure|"
    r"launch timed out|uncorrectable ECC|hardware stack error|invalid program counter|global/shared address space|"
    r"invalid access of peer GPU memory|uncorrectable NVLink|"
    r"CUDA_ERROR_(ASSERT|ILLEGAL_(ADDRESS|INSTRUCTION)|MISALIGNED_ADDRESS|LAUNCH_(FAILED|TIMEOUT)|ECC_UNCORRECTABLE|"
    r"HARDWARE_STACK_ERROR|INVALID_PC|INVALID_ADDRESS_SPACE|NVLINK_UNCORRECTABLE|CONTAINED)",
    re.IGNORECASE,
)


def is_fatal(type_names: tuple[str, ...], text: str) -> bool:
    """Return whether an exception is one of these, given the names of its class and its bases, and its text."""
    for full_name in type_names:
        package = full_name.partition(".")[0]
        name = full_name.rpartition(".")[2]
        if name in _BY_NAME or name in _BY_PACKAGE.get(package, ()):
            return True
        if full_name in _BY_TEXT and _BY_TEXT[full_name].search(text):
            return True
    # This is what writing to a dead child's pipe gives on Windows. For a bad file name, the name would follow.
    if sys.platform == "win32" and "builtins.OSError" in type_names and text == "[Errno 22] Invalid argument":
        return True
    is_from_gpu = re.search(r"cuda|\bhip error", f"{type_names[0]} {text}", re.IGNORECASE) is not None
    return is_from_gpu and _SPOILT_CONTEXT.search(text) is not None
