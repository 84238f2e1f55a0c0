"""The Ray back end: Ray places and connects, and on each node the local back end does the work.

The trainer keeps a mirror of the shared memory. One call to a node carries all that was asked of its workers, and
brings back their answers. Everything here runs with signals held, so that Ray never sees a handler's exception.
"""

import itertools
import math
import pickle
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safevec._backends.interface import Death, Events, Placement, Progress
from safevec._backends.ray import cluster
from safevec._backends.ray.mirror import Mirror
from safevec._backends.ray.node import (
    LONGEST_EXCHANGE,
    Assign,
    Control,
    Died,
    Launch,
    News,
    NodeAgent,
    Orders,
    States,
    locate,
)
from safevec._options import Options
from safevec._system.interrupts import signals_held
from safevec._system.memory.shared_file import Bytes, SharedFile
from safevec._system.process.streams import fill_closed_streams
from safevec._transport.memory import REQUESTS_FILE, TABLE_FILE
from safevec._transport.messages import Phase
from safevec._transport.requests import ATTENTION, CANCELLED, JOB, Requests
from safevec._transport.table import Table, TablePlan

_CALL_PATIENCE = 2.0
_RETRY_PAUSE = 0.05
_LONGEST_SILENCE = 30.0  # An agent answers ten times a second, but may freeze on a node that Ray finds healthy.
_DISTRUST_SECONDS = 120.0  # Ray goes on listing a dead node as alive for a while.
_AGENT_VARIABLES = {
    # Otherwise Ray kills the keepers at the trainer's death, before they can end the simulators.
    "RAY_kill_child_processes_on_worker_exit": "false",
    # Otherwise older versions hide every GPU from the agent, which reserves none, and so from its workers.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}


@dataclass(eq=False)
class _Node:
    """What the trainer knows of one node."""

    id: str
    name: str
    agent: Any
    envs: np.ndarray  # These two are masks of the environments and the workers that it serves.
    workers: np.ndarray
    links: dict[int, "RayLink"] = field(default_factory=dict)
    commands: list[Launch | Assign | Control] = field(default_factory=list)
    exchange: Any = None  # This is the open call.
    orders: bytes = b""  # The open call carries these.
    exchanges: int = 0
    silence: float = 0.0  # So many seconds have been spent waiting for the open call.
    # What it has been told.
    has_table: bool = False
    job: int = 0
    cancelled: int = 0


class RayLink:
    """The ``Link`` to a process on some node. Its commands wait for the next call to that node."""

    def __init__(self, backend: "RayBackend", key: int, variables: dict[str, str]) -> None:
        self.key = key
        self.variables = variables
        self.launched_at = time.monotonic()
        self.node: str | None = None
        self.host: _Node | None = None
        self.worker: int | None = None
        self.reservation: Any = None
        self.location: Any = None
        self.state: tuple[Progress, Sequence[int]] = (Progress(), ())
        self.expected = False
        self.death: Death | None = None
        self.unsent: list[Control] = []  # These wait until it has a host.
        self._backend = backend

    def assign(self, worker: int) -> None:
        self.worker = worker
        self._backend.hand_over(self)

    def expect_messages(self, expected: bool) -> None:
        self.expected = expected

    def send(self, message: bytes) -> None:
        self._control("send", message)

    def progress(self) -> Progress:
        return self.state[0]

    def ports(self) -> Sequence[int]:
        return self.state[1]

    def request_stack(self) -> None:
        self._control("request_stack")

    def take_stack(self) -> str:
        ray = self._backend.ray
        with suppress(ray.exceptions.RayError):
            if self.host is not None:
                return ray.get(self.host.agent.take_stack.remote(self.key), timeout=_CALL_PATIENCE)
        return ""

    def ask_to_close(self) -> None:
        self._end("ask_to_close")

    def abort(self) -> None:
        self._end("abort")

    def terminate(self) -> None:
        self._end("terminate")

    def kill(self) -> None:
        self._end("kill")

    def release(self) -> None:
        self._backend.forget(self)

    def _end(self, method: str) -> None:
        if self.host is None:
            self.death = Death(lost="it was never placed")
        self._control(method)

    def _control(self, method: str, *arguments: Any) -> None:
        (self.unsent if self.host is None else self.host.commands).append(Control(self.key, method, arguments))


class RayBackend:
    """The ``Backend`` for Ray. That protocol describes its methods."""

    def __init__(self, placement: Placement, options: Options) -> None:
        fill_closed_streams()
        self.ray = cluster.acquire()
        self._files = SharedFile.create("requests"), SharedFile.create("table")
        self.requests = Requests(self._files[REQUESTS_FILE], placement.first_envs)
        self._mirror = Mirror(self.requests)
        # The nodes have been given these requests.
        self._steps_sent = self.requests.steps.asked.copy()
        self._calls_sent = self.requests.calls.asked.copy()
        self._placement = placement
        self._options = options
        self._resources = {name: amount for name, amount in (options.resources or {}).items() if amount}
        self._nodes: dict[str, _Node] = {}
        self._links: list[RayLink] = []
        self._lost_at: dict[str, float] = {}
        self._messages: Events = []
        self._arrays: list[tuple[int, bytes]] = []
        self._keys = itertools.count()

    def share_arrays(self, arrays: Iterable[tuple[int, Bytes]]) -> None:
        self._arrays = [(offset, bytes(content)) for offset, content in arrays]

    def disown(self) -> None:
        """Do nothing, since Ray sees the trainer's death by itself."""

    def open_table(self, plan: TablePlan) -> Table:
        self._mirror.table = Table(self._files[TABLE_FILE], plan)
        return self._mirror.table

    # Placing

    def launch(self, variables: dict[str, str]) -> RayLink:
        link = RayLink(self, next(self._keys), variables)
        self._links.append(link)
        if self._resources:
            self._reserve(link)
        else:
            self._settle(link, self._least_loaded())
        return link

    def _least_loaded(self) -> str:
        def load(node: dict[str, Any]) -> tuple[bool, float]:
            known = self._nodes.get(node["NodeID"])
            cpus = node["Resources"].get("CPU", 0)
            distrusted = time.monotonic() - self._lost_at.get(node["NodeID"], -math.inf) < _DISTRUST_SECONDS
            return distrusted, (len(known.links if known else ()) + 1) / cpus if cpus else math.inf

        return min(cluster.live_nodes(self.ray), key=load)["NodeID"]

    def _reserve(self, link: RayLink) -> None:
        """Reserve a worker's resources, and run a task in the reservation to learn where that is."""
        custom = dict(self._resources)
        cpus = custom.pop("CPU", 0)
        gpus = custom.pop("GPU", 0)
        custom.pop("memory", None)
        link.reservation = self.ray.util.placement_group([self._resources], strategy="SPREAD")
        inside = self.ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(link.reservation)
        probe = self.ray.remote(num_cpus=cpus, num_gpus=gpus, resources=custom, scheduling_strategy=inside)
        link.location = probe(locate).remote()

    def _located(self, link: RayLink) -> None:
        location = link.location
        link.location = None
        try:
            node_id, gpus = self.ray.get(location)
        except self.ray.exceptions.RayError as error:
            link.death = _loss("its reservation", error)
            return
        visible = gpus or "" if "GPU" in self._resources else ""  # Those that it has not reserved are others'.
        link.variables = {"CUDA_VISIBLE_DEVICES": visible, **link.variables}
        self._settle(link, node_id)

    def _settle(self, link: RayLink, node_id: str) -> None:
        """Launch a link on a node, whose agent is started if this is its first."""
        if node_id not in self._nodes:
            nodes = cluster.live_nodes(self.ray)
            address = next((node["NodeManagerAddress"] for node in nodes if node["NodeID"] == node_id), "?")
            there = self.ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
            actor = self.ray.remote(
                num_cpus=0,
                max_concurrency=3,
                scheduling_strategy=there,
                runtime_env={"env_vars": _AGENT_VARIABLES},
                enable_task_events=False,  # Otherwise the cluster's head would keep a record of every step.
            )
            share = self._placement._replace(per_machine=math.ceil(len(self._placement.groups) / max(1, len(nodes))))
            masks = np.zeros(len(self._steps_sent), bool), np.zeros(len(self._calls_sent), bool)
            self._nodes[node_id] = _Node(node_id, f"{node_id[:8]} ({address})", actor(NodeAgent).remote(share), *masks)
        host = link.host = self._nodes[node_id]
        link.node = host.name
        host.links[link.key] = link
        host.commands.append(Launch(link.key, link.variables))
        self.hand_over(link)
        host.commands += link.unsent
        link.unsent = []

    def hand_over(self, link: RayLink) -> None:
        """Once a link has both a host and a worker, send that host the worker's rows and counters."""
        if (host := link.host) is None or (worker := link.worker) is None:
            return
        envs = np.array(self._placement.groups[worker])
        mirror = self._mirror
        calls = self.requests.calls
        state = mirror.outputs(envs, everything=True), mirror.inputs(envs), mirror.call(worker)
        host.commands.append(Assign(link.key, worker, *state, calls.answered.item(worker), self.requests.tallies[envs]))
        host.envs[envs] = host.workers[worker] = True
        self._steps_sent[envs] = self.requests.steps.asked[envs]
        self._calls_sent[worker] = calls.asked[worker]

    # Talking

    def ring(self, number: int, workers: int) -> None:
        with signals_held():
            self._send()

    def _send(self) -> None:
        """Open a call to each node that has something to hear or to tell."""
        waiting = [node for node in self._nodes.values() if node.exchange is not None and self._has_orders(node)]
        for node in waiting:
            node.agent.wake.remote(node.exchanges)
        for node in waiting:
            self._collect(node, LONGEST_EXCHANGE)  # If it takes longer, the orders go with the next wait.
        for node in self._nodes.values():
            if node.exchange is None and (self._is_busy(node) or self._has_orders(node)):
                node.exchanges += 1
                node.orders = pickle.dumps(self._take_orders(node), 5)
                node.exchange = node.agent.exchange.remote(node.orders)
                node.silence = 0.0

    def _is_busy(self, node: _Node) -> bool:
        steps = self.requests.steps
        calls = self.requests.calls
        unanswered = node.envs & (steps.asked != steps.answered), node.workers & (calls.asked != calls.answered)
        return any(map(np.count_nonzero, unanswered)) or any(link.expected for link in node.links.values())

    def _unsent(self, node: _Node) -> tuple[np.ndarray, np.ndarray]:
        envs = node.envs & (self.requests.steps.asked != self._steps_sent)
        return envs.nonzero()[0], (node.workers & (self.requests.calls.asked != self._calls_sent)).nonzero()[0]

    def _has_orders(self, node: _Node) -> bool:
        cancels = node.cancelled != self.requests.control[CANCELLED] and self._is_busy(node)
        return bool(node.commands) or cancels or any(map(len, self._unsent(node)))

    def _take_orders(self, node: _Node) -> Orders:
        requests = self.requests
        mirror = self._mirror
        envs, workers = self._unsent(node)
        job = requests.control[JOB]
        orders = Orders(
            node.exchanges,
            requests.new_number(),
            self._arrays if node.exchanges == 1 else [],
            None if node.has_table or mirror.table is None else mirror.table.plan,
            None if node.job == job else (job, requests.mailboxes.read(requests.job_mailbox)),
            requests.control[CANCELLED],
            node.commands,
            mirror.inputs(envs),
            list(map(mirror.call, workers.tolist())),
        )
        node.commands = []
        node.has_table = mirror.table is not None
        node.job = job
        node.cancelled = orders.cancelled
        self._steps_sent[envs] = requests.steps.asked[envs]
        self._calls_sent[workers] = requests.calls.asked[workers]
        return orders

    def wait(self, seconds: float) -> Events:
        answered = self.requests.steps.answered.tobytes(), self.requests.calls.answered.tobytes()
        self._send()
        unplaced = {link.location: link for link in self._links if link.location is not None and not link.death}
        calls = {node.exchange: node for node in self._nodes.values() if node.exchange is not None}
        news = answered != (self.requests.steps.answered.tobytes(), self.requests.calls.answered.tobytes())
        # A signal cannot cut Ray's waits short, so they are short.
        seconds = 0 if news or self._messages or any(link.death for link in self._links) else min(seconds, 0.1)
        if len(calls) == 1 and not unplaced:
            self._collect(next(iter(calls.values())), seconds)
        elif calls or unplaced:
            began = time.monotonic()
            for ready in self.ray.wait([*calls, *unplaced], timeout=seconds)[0]:
                if ready in calls:
                    self._collect(calls.pop(ready), _CALL_PATIENCE)
                else:
                    self._located(unplaced.pop(ready))
            for node in calls.values():
                self._note_silence(node, min(seconds, time.monotonic() - began))
        else:
            time.sleep(seconds)
        for link in unplaced.values():
            self._give_up_if_overdue(link)
        events = self._messages
        self._messages = []
        return events + [(link, link.death) for link in self._links if link.death is not None]

    def memory(self, links: Sequence[RayLink | None]) -> list[int]:
        calls = {node: node.agent.memory.remote(list(node.links)) for node in self._nodes.values()}
        found: dict[RayLink | None, int] = {}
        for node, call in calls.items():
            with suppress(self.ray.exceptions.RayError):
                used, states = self.ray.get(call, timeout=_CALL_PATIENCE)
                found.update(zip(node.links.values(), used, strict=True))
                self._note_states(node, states)
        return [found.get(link, 0) for link in links]

    def _give_up_if_overdue(self, link: RayLink) -> None:
        # Just ahead of the watchdog, which would take this for a hang and try again.
        if time.monotonic() - link.launched_at > 0.8 * (self._options.start_timeout or math.inf):
            why = cluster.shortfall(self.ray, self._resources, len(self._placement.groups))
            link.death = Death(lost=why, hopeless=True)

    def _collect(self, node: _Node, seconds: float) -> None:
        """Wait for a node's open call, and store its news in the mirror."""
        try:
            news: News = pickle.loads(self.ray.get(node.exchange, timeout=seconds))
        except self.ray.exceptions.GetTimeoutError:
            return self._note_silence(node, seconds)
        except self.ray.exceptions.ActorUnavailableError:  # It may come back, and may have done the work already.
            time.sleep(_RETRY_PAUSE)
            node.exchange = node.agent.exchange.remote(node.orders)
            return self._note_silence(node, _RETRY_PAUSE)
        except self.ray.exceptions.RayError as error:
            return self._lose(node, error)
        node.exchange = None
        self.requests.tallies[news.tallies[0]] = news.tallies[1]
        if news.outputs is not None:
            self._mirror.apply_outputs(news.outputs)
            if self._mirror.table is not None:
                self._mirror.table.arrivals[news.outputs.envs] = time.perf_counter_ns()
        for reply in news.replies:
            self._mirror.apply_reply(reply)
        self._note_states(node, news.states)
        for key, event in news.events:
            if (link := node.links.get(key)) is not None:
                self._on_event(link, event)

    def _note_states(self, node: _Node, states: States) -> None:
        for key, state in states.items():
            if key in node.links:
                node.links[key].state = state

    def _on_event(self, link: RayLink, event: Any) -> None:
        self.requests.control[ATTENTION] = 1
        if not isinstance(event, Died):
            self._messages.append((link, event))
            return
        link.death = event.death
        self._mirror.apply_outputs(event.outputs)
        calls = self.requests.calls
        worker = link.worker
        if event.reply is not None and self._calls_sent[worker] == calls.asked[worker] != calls.answered[worker]:
            self._mirror.apply_reply(event.reply)  # This has the tasks that it finished.
        self._take_back(link)

    def _take_back(self, link: RayLink) -> None:
        if link.host is not None and link.worker is not None:
            link.host.envs[self._placement.groups[link.worker]] = link.host.workers[link.worker] = False
            link.worker = None

    def _note_silence(self, node: _Node, seconds: float) -> None:
        node.silence += seconds
        # The first call also starts the agent, which start_timeout bounds.
        if node.silence > _LONGEST_SILENCE and node.exchanges > 1:
            try:
                self.ray.get(node.agent.wake.remote(0), timeout=_CALL_PATIENCE)
                node.silence = 0.0  # It is only busy, perhaps with ending many simulators.
            except self.ray.exceptions.RayError:
                self._lose(node, TimeoutError(f"it has not answered for {node.silence:.0f} s"))

    def _lose(self, node: _Node, error: Exception) -> None:
        """Give up a node. Each of its workers dies, and is restarted elsewhere as after any crash."""
        del self._nodes[node.id]
        self._lost_at[node.id] = time.monotonic()
        for link in node.links.values():
            link.death = link.death or _loss(f"node {node.name}", error, link.ports(), link.progress().pid)
        self.ray.kill(node.agent)

    def forget(self, link: RayLink) -> None:
        """Drop a link that is released, and its reservation."""
        self._links.remove(link)
        if (host := link.host) is not None:
            del host.links[link.key]
            if link.death is None and link.worker is not None and host.id in self._nodes:
                # It could not be killed. Whatever it may still answer must never be believed.
                self._lose(host, TimeoutError("a worker there could not be ended"))
        if link.reservation is not None:
            self.ray.util.remove_placement_group(link.reservation)

    def close(self) -> None:
        try:
            if self.ray.is_initialized():
                for node in self._nodes.values():
                    with suppress(self.ray.exceptions.RayError):
                        self.ray.get(node.agent.close.remote(), timeout=5 * _CALL_PATIENCE)
                    self.ray.kill(node.agent)
                self._nodes.clear()
                for link in list(self._links):
                    self.forget(link)
        finally:
            self._arrays = []
            for resource in (self.requests, self._mirror.table, *self._files):
                if resource is not None:
                    resource.close()
            cluster.release(self.ray)


def _loss(what: str, error: Exception, ports: Sequence[int] = (), pid: int = 0) -> Death:
    if "No module named" in str(error):
        missing = next(line for line in str(error).splitlines() if "No module named" in line)
        return Death(lost=f"{what}: {missing.strip()}. {cluster.SHIP_MODULES}", hopeless=True)
    return Death(progress=Progress(pid, Phase.IDLE), stderr=str(error), ports=ports, lost=f"{what} was lost")
