"""The Ray back end: Ray places and connects, and on each node the local back end does the work.

The parent keeps its own copy of the shared file. One call to a node carries all that its workers need
from that file, and brings back what they wrote.
"""

import itertools
import math
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from safevec._backends import ray_cluster
from safevec._backends.backend import Link, Placement, Progress, Remains, Reply, Request
from safevec._backends.ray_node import Control, Launch, News, NodeAgent, Send, locate, read_pieces
from safevec._errors import BadTypeError
from safevec._options import Options
from safevec._system.interrupts import uninterrupted
from safevec._system.shared_file import SharedFile
from safevec._transport.buffers import Span
from safevec._transport.messages import Phase

_CALL_PATIENCE = 2.0
_LONGEST_SILENCE = 30.0  # an agent answers ten times a second, but may freeze on a node that Ray finds healthy
_DISTRUST_SECONDS = 120.0  # Ray goes on listing a dead node as alive for a while
# Otherwise Ray kills the keepers at the trainer's death, before they can end the simulators.
_AGENT_VARIABLES = {"RAY_kill_child_processes_on_worker_exit": "false"}


@dataclass(eq=False)
class _Node:
    id: str
    name: str
    agent: Any
    links: dict[int, "RayLink"] = field(default_factory=dict)
    commands: list[Launch | Send | Control] = field(default_factory=list)
    inputs: list[Span] = field(default_factory=list)  # what those commands need of the shared file
    exchange: Any = None  # the open call
    exchanges: int = 0
    silence: float = 0.0  # seconds spent waiting for the open call
    input_version: int | None = None

    def has_business(self) -> bool:
        return bool(self.commands) or any(link.awaited or link.doomed for link in self.links.values())


class RayLink:
    def __init__(self, backend: "RayBackend", key: int, variables: dict[str, str]) -> None:
        self.key, self.variables, self.launched_at = key, variables, time.monotonic()
        self.node: str | None = None
        self.host: _Node | None = None
        self.reservation: Any = None
        self.location: Any = None
        self.state: tuple[Progress, Sequence[int]] = (Progress(), ())
        self.awaited: int | None = None
        self.doomed = False
        self.remains: Remains | None = None
        self.unsent: tuple[int, Request] | None = None
        self._backend = backend

    def send(self, number: int, request: Request) -> None:
        self.awaited = number
        if self.host is None:
            self.unsent = number, request
            return
        inputs, outputs, version = request.traffic() if request.traffic else ([], [], None)
        if version is None or version != self.host.input_version:
            self.host.inputs += inputs
        self.host.commands.append(Send(self.key, number, int(request.kind), request.payload, outputs, request.lockstep))
        self.host.input_version = version or self.host.input_version

    def progress(self) -> Progress:
        return self.state[0]

    def ports(self) -> Sequence[int]:
        return self.state[1]

    def stack(self) -> str:
        ray = self._backend.ray
        with suppress(ray.exceptions.RayError):
            return "" if self.host is None else ray.get(self.host.agent.stack.remote(self.key), timeout=_CALL_PATIENCE)
        return ""

    def set_cancelled(self, cancelled: bool) -> None:
        if self.host is not None:
            self.host.commands.append(Control(self.key, "set_cancelled", (cancelled,)))

    def ask_to_close(self) -> None:
        self._end("ask_to_close")

    def terminate(self) -> None:
        self._end("terminate")

    def kill(self) -> None:
        self._end("kill")

    def release(self) -> None:
        self._backend.forget(self)

    def _end(self, method: str) -> None:
        self.doomed = True
        if self.host is None:
            self.remains = Remains(lost="it was never placed")
        else:
            self.host.commands.append(Control(self.key, method))


class RayBackend:
    def __init__(self, placement: Placement, options: Options) -> None:
        if placement.inherited_fds:
            raise BadTypeError("a factory captures a multiprocessing queue, pipe or value, which cannot reach Ray.")
        self.ray = ray_cluster.acquire()
        self.shared = SharedFile.create("buffers")
        self._placement, self._options = placement, options
        self._resources = {name: amount for name, amount in (options.resources or {}).items() if amount}
        self._nodes: dict[str, _Node] = {}
        self._links: list[RayLink] = []
        self._lost_at: dict[str, float] = {}
        self._replies: list[tuple[Link, Reply | Remains]] = []
        self._keys = itertools.count()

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
            known, cpus = self._nodes.get(node["NodeID"]), node["Resources"].get("CPU", 0)
            distrusted = time.monotonic() - self._lost_at.get(node["NodeID"], -math.inf) < _DISTRUST_SECONDS
            return distrusted, (len(known.links if known else ()) + 1) / cpus if cpus else math.inf

        return min(ray_cluster.live_nodes(self.ray), key=load)["NodeID"]

    def _reserve(self, link: RayLink) -> None:
        custom = dict(self._resources)
        cpus, gpus = custom.pop("CPU", 0), custom.pop("GPU", 0)
        custom.pop("memory", None)
        link.reservation = self.ray.util.placement_group([self._resources], strategy="SPREAD")
        inside = self.ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(link.reservation)
        probe = self.ray.remote(num_cpus=cpus, num_gpus=gpus, resources=custom, scheduling_strategy=inside)
        link.location = probe(locate).remote()

    def _located(self, link: RayLink) -> None:
        location, link.location = link.location, None
        try:
            node_id, gpus = self.ray.get(location)
        except self.ray.exceptions.RayError as error:
            link.remains = _loss("its reservation", error)
            return
        if gpus and "GPU" in self._resources:
            link.variables = {"CUDA_VISIBLE_DEVICES": gpus, **link.variables}
        self._settle(link, node_id)

    def _settle(self, link: RayLink, node_id: str) -> None:
        if node_id not in self._nodes:
            nodes = ray_cluster.live_nodes(self.ray)
            address = next((node["NodeManagerAddress"] for node in nodes if node["NodeID"] == node_id), "?")
            there = self.ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
            actor = self.ray.remote(
                num_cpus=0,
                max_concurrency=3,
                scheduling_strategy=there,
                runtime_env={"env_vars": _AGENT_VARIABLES},
                enable_task_events=False,  # or the cluster's head would keep a record of every step
            )
            share = self._placement._replace(workers=math.ceil(self._placement.workers / max(1, len(nodes))))
            self._nodes[node_id] = _Node(node_id, f"{node_id[:8]} ({address})", actor(NodeAgent).remote(share))
        host = link.host = self._nodes[node_id]
        link.node, host.links[link.key] = host.name, link
        host.commands.append(Launch(link.key, link.variables))
        if link.unsent is not None:
            link.send(*link.unsent)

    # Talking

    def flush(self) -> None:
        waiting = [node for node in self._nodes.values() if node.commands and node.exchange is not None]
        for node in waiting:
            node.agent.wake.remote(node.exchanges)
        for node in waiting:
            self._collect(node, _CALL_PATIENCE / 20)  # if it takes longer, the commands go with the next wait
        if due := [node for node in self._nodes.values() if node.exchange is None and node.has_business()]:
            with uninterrupted():
                for node in due:
                    node.exchanges += 1
                    orders = pickle.dumps((node.exchanges, read_pieces(self.shared, node.inputs), node.commands), 5)
                    node.exchange = node.agent.exchange.remote(orders)
                    node.commands, node.inputs, node.silence = [], [], 0.0

    def convoy(self, links: Sequence[RayLink]) -> None:
        """The workers' memory is out of reach."""

    def wait(self, seconds: float) -> list[tuple[Link, Reply | Remains]]:
        self.flush()
        unplaced = {link.location: link for link in self._links if link.location is not None and not link.remains}
        calls = {node.exchange: node for node in self._nodes.values() if node.exchange is not None}
        if self._replies or any(link.remains for link in self._links):
            seconds = 0
        if len(calls) == 1 and not unplaced:
            self._collect(next(iter(calls.values())), seconds)
        elif calls or unplaced:
            began = time.monotonic()
            for ready in self.ray.wait([*calls, *unplaced], timeout=seconds)[0]:
                if ready in calls:
                    self._collect(calls.pop(ready), _CALL_PATIENCE)
                else:
                    with uninterrupted():
                        self._located(unplaced.pop(ready))
            for node in calls.values():
                self._note_silence(node, min(seconds, time.monotonic() - began))
        else:
            time.sleep(seconds)
        for link in unplaced.values():
            self._give_up_if_overdue(link)
        events, self._replies = self._replies, []
        return events + [(link, link.remains) for link in self._links if link.remains is not None]

    def _give_up_if_overdue(self, link: RayLink) -> None:
        # Just ahead of the watchdog, which would take this for a hang and try again.
        if time.monotonic() - link.launched_at > 0.8 * (self._options.start_timeout or math.inf):
            why = ray_cluster.shortfall(self.ray, self._resources, self._placement.workers)
            link.remains = Remains(lost=why, hopeless=True)

    def _collect(self, node: _Node, seconds: float) -> None:
        try:
            news: News = pickle.loads(self.ray.get(node.exchange, timeout=seconds))
        except self.ray.exceptions.GetTimeoutError:
            return self._note_silence(node, seconds)
        except self.ray.exceptions.RayError as error:
            return self._lose(node, error)
        for offset, content in news.outputs:
            self.shared.write(offset, content)
        for key, state in news.states.items():
            if key in node.links:
                node.links[key].state = state
        for key, event in news.events:
            link = node.links.get(key)
            if link is not None and isinstance(event, Remains):
                link.remains = event
            elif link is not None and not isinstance(event, Remains):
                link.awaited = None if link.awaited == event[0] else link.awaited
                self._replies.append((link, event))
        node.exchange = None

    def _note_silence(self, node: _Node, seconds: float) -> None:
        node.silence += seconds
        # The first call also starts the agent, which start_timeout bounds.
        if node.silence > _LONGEST_SILENCE and node.exchanges > 1:
            try:
                self.ray.get(node.agent.wake.remote(0), timeout=_CALL_PATIENCE)
                node.silence = 0.0  # it is only busy, perhaps with ending many simulators
            except self.ray.exceptions.RayError:
                self._lose(node, TimeoutError(f"it has not answered for {node.silence:.0f} s"))

    def _lose(self, node: _Node, error: Exception) -> None:
        with uninterrupted():
            del self._nodes[node.id]
            self._lost_at[node.id] = time.monotonic()
            for link in node.links.values():
                link.remains = link.remains or _loss(f"node {node.name}", error, link.ports(), link.progress().pid)
            self.ray.kill(node.agent)

    def forget(self, link: RayLink) -> None:
        self._links.remove(link)
        if link.host is not None:
            del link.host.links[link.key]
        if link.reservation is not None:
            self.ray.util.remove_placement_group(link.reservation)

    def close(self) -> None:
        try:
            if self.ray.is_initialized():
                for link in list(self._links):
                    self.forget(link)
                for node in self._nodes.values():
                    with suppress(self.ray.exceptions.RayError):
                        self.ray.get(node.agent.close.remote(), timeout=5 * _CALL_PATIENCE)
                    self.ray.kill(node.agent)
        finally:
            self.shared.close()
            ray_cluster.release(self.ray)


def _loss(what: str, error: Exception, ports: Sequence[int] = (), pid: int = 0) -> Remains:
    if "No module named" in str(error):
        missing = next(line for line in str(error).splitlines() if "No module named" in line)
        return Remains(lost=f"{what}: {missing.strip()}. {ray_cluster.SHIP_MODULES}", hopeless=True)
    return Remains(progress=Progress(pid, Phase.IDLE), stderr=str(error), ports=ports, lost=f"{what} was lost")
