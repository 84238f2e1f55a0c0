"""The Ray actor on each node. It drives the local back end there on the trainer's behalf."""

import os
import pickle
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import psutil

from safevec._backends.interface import Death, Events, Link, Placement, Progress
from safevec._backends.local import LocalBackend, LocalLink
from safevec._backends.ray.mirror import Inputs, Message, Mirror, Outputs
from safevec._system.memory.bell import bit_of
from safevec._system.memory.ordering import fence
from safevec._system.memory.shared_file import Bytes
from safevec._system.process.spawn import Surroundings
from safevec._transport.requests import CANCELLED, FIRST_READY, JOB, Counters
from safevec._transport.table import TablePlan

LONGEST_EXCHANGE = 0.1  # so that the trainer's watchdog sees fresh progress
# Here and below, a link goes by its key, which no later process of the same worker shares.
States = dict[int, tuple[Progress, Sequence[int]]]  # Each link has its progress and its leased ports.


class Launch(NamedTuple):
    """The command to start a process."""

    link: int
    variables: dict[str, str]


class Assign(NamedTuple):
    """The command that a process serve a worker. It has all that the worker's earlier processes left, on any node."""

    link: int
    worker: int
    outputs: Outputs | None
    inputs: Inputs | None
    call: Message
    call_answered: int
    tallies: np.ndarray


class Control(NamedTuple):
    """The command to call one of a ``Link``'s methods."""

    link: int
    method: str
    arguments: tuple[Any, ...] = ()


class Orders(NamedTuple):
    """All that the trainer has for a node since its last call."""

    number: int
    bell: int
    arrays: list[tuple[int, bytes]]
    table: TablePlan | None
    job: tuple[int, bytearray] | None
    cancelled: int
    commands: list[Launch | Assign | Control]
    inputs: Inputs | None
    calls: list[Message]


class Died(NamedTuple):
    """A process's death, with all that it left in the shared memory."""

    death: Death
    outputs: Outputs | None = None
    reply: Message | None = None


class News(NamedTuple):
    """All that a node has for the trainer since its last answer."""

    outputs: Outputs | None
    replies: list[Message]
    events: list[tuple[int, Bytes | Died]]
    states: States  # This is empty after most ordinary steps.
    tallies: tuple[np.ndarray, np.ndarray]  # This is a mask of environments, and their rows.


def locate() -> tuple[str, str | None]:
    """Return this node's id, and the GPUs that Ray has given the reservation in which this runs."""
    import ray

    return ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES")


class _Owned:
    """The counters of this node's living workers. Here ``collected`` says which answers the trainer has been sent."""

    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.mask = np.zeros(len(counters.asked), bool)

    def drop_others(self) -> None:
        """Stop waiting for requests to a worker that has died. The trainer gives them to its successor."""
        np.copyto(self.counters.answered, self.counters.asked, where=~self.mask)

    def due(self) -> np.ndarray:
        """Return the mask of the requests whose answers the trainer has not been sent."""
        return self.mask & (self.counters.asked != self.counters.collected)

    def set_alarm(self) -> bool:
        """Return False once there is enough to send: all answers of a step in lockstep, or any of a first-ready one."""
        due = self.counters.asked[self.due()]
        if not len(due):
            self.counters.clear_alarm()
            return True
        return self.counters.set_alarm(len(due) - 1 if np.count_nonzero(due & FIRST_READY) else 0)

    def collect(self) -> np.ndarray:
        """Return the indices of the new answers, and count them as sent."""
        (indices,) = (self.due() & (self.counters.asked == self.counters.answered)).nonzero()
        self.counters.collected[indices] = self.counters.asked[indices]
        fence()  # Results must be read after their answer.
        return indices


class NodeAgent:
    """The actor. Ray runs its methods in several threads, so that ``wake`` can reach an open ``exchange``."""

    def __init__(self, placement: Placement) -> None:
        surroundings = replace(Surroundings.capture(), is_trainer=False)
        if "OMP_NUM_THREADS" not in psutil.Process().environ():  # Ray has set it to 1 since, where the user set none.
            surroundings.environ.pop("OMP_NUM_THREADS", None)
        self._exchanging = threading.Lock()
        self._latest = (0, b"")
        self._backend = LocalBackend(surroundings, placement)
        self._groups = placement.groups
        self._requests = self._backend.requests
        self._mirror = Mirror(self._backend.requests)
        self._steps = _Owned(self._requests.steps)
        self._calls = _Owned(self._requests.calls)
        self._bits = np.repeat([bit_of(worker) for worker in range(len(self._groups))], list(map(len, self._groups)))
        self._links: dict[int, LocalLink] = {}
        self._keys: dict[Link, int] = {}
        self._wake_up, self._waker = socket.socketpair()
        self._wake_up.setblocking(False)
        self._waker.setblocking(False)
        self._backend.readiness.add(self._wake_up.fileno())
        self._woken = 0
        self._states_due = 0.0

    def exchange(self, pickled: bytes) -> bytes:
        """Carry out ``Orders``, and wait briefly for ``News``. The trainer has one such call open at a time.

        Both go as plain pickles, since Ray's own serialiser is slow for many small objects.
        """
        orders: Orders = pickle.loads(pickled)
        with self._exchanging:  # After a break in the connection, the same orders come again.
            if orders.number > self._latest[0]:
                self._latest = orders.number, self._exchange(orders)
            return self._latest[1]

    def _exchange(self, orders: Orders) -> bytes:
        failed = self._carry_out(orders)
        heard: Events = []
        deadline = time.monotonic() + LONGEST_EXCHANGE
        while not heard and self._steps.set_alarm() and self._calls.set_alarm():
            left = 0.0 if failed or self._woken >= orders.number else max(0.0, deadline - time.monotonic())
            heard = self._backend.wait(left)
            with suppress(BlockingIOError):
                self._wake_up.recv(4096)
            if not left:
                break
        envs = self._steps.collect()
        workers = self._calls.collect()
        tallies = self._steps.mask.copy(), self._requests.tallies[self._steps.mask]
        outputs = self._mirror.outputs(envs)
        replies = list(map(self._mirror.reply, workers.tolist()))
        # After the answers, so that whatever a worker said before one goes with it.
        heard += [each for each in self._backend.wait(0) if each not in heard or not isinstance(each[1], Death)]
        events = [
            (self._keys[link], self._reap(link, what) if isinstance(what, Death) else what) for link, what in heard
        ]
        states = self._states() if events or time.monotonic() >= self._states_due else {}
        return pickle.dumps(News(outputs, replies, [*failed, *events], states, tallies), 5)

    def wake(self, number: int) -> None:
        """Make an open exchange return, since the trainer has more to send."""
        self._woken = max(self._woken, number)
        with suppress(BlockingIOError):  # It has been woken often enough.
            self._waker.send(b"!")

    def take_stack(self, link: int) -> str:
        """Return the stacks that a process has recorded."""
        return self._links[link].take_stack() if link in self._links else ""

    def memory(self, links: list[int]) -> tuple[list[int], States]:
        """Return the memory of these processes, and what every process is doing."""
        states: States = {key: (link.progress(), link.ports()) for key, link in list(self._links.items())}
        return self._backend.memory(list(map(self._links.get, links))), states

    def close(self) -> None:
        """Kill what is left on this node."""
        self._backend.close()

    def _states(self) -> States:
        self._states_due = time.monotonic() + LONGEST_EXCHANGE
        return {key: (link.progress(), link.ports()) for key, link in self._links.items()}

    def _carry_out(self, orders: Orders) -> list[tuple[int, Died]]:
        """Carry out the orders, and return the launches that failed."""
        requests = self._requests
        failed = []
        self._backend.share_arrays(orders.arrays)
        if orders.table is not None:
            self._mirror.table = self._backend.open_table(orders.table)
        if orders.job is not None:
            requests.mailboxes.write(requests.job_mailbox, [orders.job[1]])
            requests.control[JOB] = orders.job[0]
        requests.control[CANCELLED] = orders.cancelled
        for command in orders.commands:
            if isinstance(command, Launch):
                try:
                    link = self._backend.launch(command.variables)
                    self._links[command.link] = link
                    self._keys[link] = command.link
                except OSError as error:
                    failed.append((command.link, Died(Death(lost=f"cannot start a process: {error}"))))
            elif command.link not in self._links:  # It has died, as the trainer is about to learn.
                continue
            elif isinstance(command, Assign):
                self._assign(command)
            else:
                getattr(self._links[command.link], command.method)(*command.arguments)
        self._mirror.apply_inputs(orders.inputs)
        waking = 0 if orders.inputs is None else int(np.bitwise_or.reduce(self._bits[orders.inputs.envs]))
        for call in orders.calls:
            self._mirror.apply_call(call)
            waking |= bit_of(call.worker)
        self._steps.drop_others()
        self._calls.drop_others()
        if waking or any(isinstance(command, Assign) for command in orders.commands):
            self._backend.ring(orders.bell, waking)
        return failed

    def _assign(self, command: Assign) -> None:
        worker = command.worker
        envs = self._groups[command.worker]
        steps = self._steps
        calls = self._calls
        self._links[command.link].assign(worker)
        self._mirror.apply_outputs(command.outputs)
        self._mirror.apply_inputs(command.inputs)
        self._mirror.apply_call(command.call)
        calls.counters.answered[worker] = calls.counters.collected[worker] = command.call_answered
        steps.counters.collected[envs] = steps.counters.answered[envs]
        self._requests.tallies[envs] = command.tallies
        steps.mask[envs] = calls.mask[worker] = True

    def _reap(self, link: Any, death: Death) -> Died:
        del self._links[self._keys.pop(link)]
        link.release()
        if (worker := link.worker) is None:
            return Died(death)
        envs = np.array(self._groups[worker])
        died = Died(death, self._mirror.outputs(envs, everything=True), self._mirror.reply(worker))
        self._steps.mask[envs] = self._calls.mask[worker] = False
        self._steps.drop_others()
        self._calls.drop_others()
        return died
