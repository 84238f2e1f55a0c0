"""Which exceptions are crashes. Each is raised by its real library, against a server on this machine."""

import contextlib
import http.server
import socket
import threading
import urllib.request

import httpx
import pytest
import requests
import zmq
from py4j.java_gateway import GatewayParameters, JavaGateway
from websockets.sync.client import connect
from websockets.sync.server import serve

from safevec import SafeVectorEnv
from safevec._reports.faults import is_crash
from safevec._transport.messages import Phase
from safevec._worker.failures import describe
from tests.envs import Scripted

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url, timeout=0.2).raise_for_status()


GETS = {
    "requests": with_requests,
    "httpx": lambda url: httpx.get(url, timeout=0.2, trust_env=False, verify=False).raise_for_status(),
    "urllib": lambda url: DIRECT.open(url, timeout=0.2).read(),
}


def crashes(action):
    with pytest.raises(Exception) as caught:
        action()
    return is_crash(describe(caught.value, Phase.STEP, 0, 0), ())


@contextlib.contextmanager
def running(server):
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        yield server.socket.getsockname()[1]
    finally:
        server.shutdown()
        thread.join()


@pytest.fixture
def deaf():
    """A port that refuses each connection."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


class Simulator(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/frozen":
            self.rfile.read(1)
        elif self.path != "/dies":
            self.send_response(500 if self.path == "/status" else 200)
            self.send_header("Content-Length", "0" if self.path == "/status" else "99")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("library", GETS)
def test_a_lost_http_simulator_is_a_crash_and_a_status_is_not(library, deaf):
    get = GETS[library]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Simulator) as server, running(server) as port:
        verdicts = {
            path: crashes(lambda path=path: get(f"http://127.0.0.1:{port}/{path}"))
            for path in ("dies", "frozen", "cut", "status")
        }
    assert verdicts == {"dies": True, "frozen": True, "cut": True, "status": False}
    assert crashes(lambda: get(f"http://127.0.0.1:{deaf}/")) and not crashes(lambda: get("htp://mistyped"))


def test_zeromq(deaf):
    with zmq.Context() as context, context.socket(zmq.REQ) as client:
        client.rcvtimeo, client.linger = 50, 0
        client.connect(f"tcp://127.0.0.1:{deaf}")
        assert not crashes(client.recv)  # out of turn
        client.send(b"step")
        assert crashes(client.recv)


def test_websockets():
    server = serve(lambda connection: connection.socket.shutdown(socket.SHUT_RDWR), "127.0.0.1", 0)
    with running(server) as port, connect("ws://sim", sock=socket.create_connection(("127.0.0.1", port))) as client:
        assert crashes(client.recv)


def test_py4j(deaf):
    assert crashes(JavaGateway(gateway_parameters=GatewayParameters("127.0.0.1", deaf)).entry_point.step)


def raising(module, name, text=""):
    def action():
        raise type(name, (Exception,), {"__module__": module})(text)

    return action


@pytest.mark.parametrize(
    ("module", "name", "text", "expected"),
    [
        ("msgpackrpc.error", "TransportError", "", True),
        ("msgpackrpc.error", "TimeoutError", "", True),
        ("msgpackrpc.error", "NoMethodError", "", False),
        ("vizdoom.vizdoom", "MessageQueueException", "", True),
        ("vizdoom.vizdoom", "SharedMemoryException", "", True),
        ("vizdoom.vizdoom", "FileDoesNotExistException", "", False),
        ("py4j.protocol", "Py4JError", "An error occurred while calling o1.step", True),
        ("py4j.protocol", "Py4JError", "An error occurred while calling o1.step. Trace:\nno such method\n", False),
        ("torch", "AcceleratorError", "CUDA error: device-side assert triggered", True),
        ("builtins", "RuntimeError", "CUDA error: an illegal memory access was encountered", True),
        ("builtins", "RuntimeError", "INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS", True),
        ("builtins", "RuntimeError", "HIP error: an illegal memory access was encountered", True),
        ("builtins", "RuntimeError", "CUDA error: Invalid access of peer GPU memory over nvlink", True),
        ("builtins", "RuntimeError", "CUDA error: uncorrectable NVLink error detected during the execution", True),
        ("builtins", "RuntimeError", "INTERNAL: CUDA_ERROR_INVALID_PC", True),
        ("builtins", "OSError", "[WinError -529697949] Windows Error 0xe06d7363", True),
        ("torch", "OutOfMemoryError", "CUDA out of memory", False),
        (
            "builtins",
            "RuntimeError",
            "CUDA error: invalid device ordinal\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
            False,
        ),
        ("builtins", "ValueError", "illegal instruction for the robot", False),
    ],
)
def test_names_and_texts_of_libraries_that_are_not_run_here(module, name, text, expected):
    assert crashes(raising(module, name, text)) == expected


def test_a_cause_counts_and_a_bug_in_an_except_block_does_not():
    def step(action):
        try:
            raise ConnectionResetError
        except ConnectionResetError as error:
            if action:
                raise RuntimeError("the simulator failed") from error
            return {}["missing"]

    with SafeVectorEnv([lambda: Scripted(step)], spares=0) as envs:
        envs.reset()
        with pytest.raises(KeyError):
            envs.step([0])
        assert envs.step([1])[3][0] and [report.cause for report in envs.crashes] == [
            "RuntimeError: the simulator failed"
        ]
