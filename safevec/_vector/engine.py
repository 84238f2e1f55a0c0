"""The engine under every vector class: running workers, their table, and the objects that step and call them."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from safevec._errors import MisuseError, SafeVecError
from safevec._options import Options
from safevec._replay.archive import Archive, RecordingWhileBuilding
from safevec._replay.checkpoints import Checkpoints
from safevec._replay.journal import Journal
from safevec._replay.resumer import Resumer
from safevec._supervisor.blueprint import Factory
from safevec._supervisor.engine import Engine
from safevec._system.host import portable
from safevec._system.interrupts import signals_held
from safevec._transport.layout import Layout, Leaf
from safevec._transport.messages import Access, Autoreset, Description, Limit, StepPlan
from safevec._transport.table import Table, TablePlan
from safevec._vector.calls import Calls
from safevec._vector.first_ready import FirstReady
from safevec._vector.own_pace import OwnPace
from safevec._vector.rows import Rows
from safevec._vector.steps import Steps


class Device(Protocol):
    """Where observations go, if not into numpy arrays."""

    copies: bool
    """Whether it copies the observations itself, so that it can be given views of the table."""

    def pin(self, columns: Sequence[np.ndarray]) -> None:
        """Prepare for quick copies from these arrays, which lie one after another in one mapping."""

    def unpin(self) -> None:
        """Undo ``pin``."""


class Shape(NamedTuple):
    """How an adapter lays out the environments that the workers have built. The spaces are those of one row."""

    rows: Rows
    observation_space: gymnasium.Space
    action_space: gymnasium.Space


class Conventions(NamedTuple):
    """How one framework differs from another."""

    autoreset: Autoreset
    choose_shape: Callable[[list[Description]], Shape]  # It also raises an error if the environments do not fit.
    stack: Callable[[gymnasium.Space, Leaf, list[Any]], Any]  # This batches values that have no fixed shape.
    vector_rewards: bool = False
    device: Device | None = None
    max_concurrency: int | None = None


class VectorEngine(Engine):
    """When its constructor returns, every environment is built and waits for its first reset."""

    def __init__(self, factories: Sequence[Factory], options: Options, conventions: Conventions) -> None:
        super().__init__(factories, options, {Limit.STEPPING: conventions.max_concurrency}, for_pool=False)
        supervisor = self.supervisor
        device = conventions.device
        copies = options.copy and not (device is not None and device.copies)
        with self.closing_on_error():
            archive = Archive(options, supervisor.blueprint, supervisor.history, supervisor.reporter)
            self.descriptions = supervisor.build(RecordingWhileBuilding(archive))
            shape = conventions.choose_shape(self.descriptions)
            self.rows = shape.rows
            self.observation_space = shape.observation_space
            self.action_space = shape.action_space
            plan = _plan(options, conventions, shape, copies)
            spaces = shape.observation_space, shape.action_space
            first_seeds = None if options.seed is None else [options.seed + offset for offset in self.rows.seed_offsets]
            with signals_held():
                table = self._open_table(plan.table)
                journal = Journal(table, supervisor.requests, supervisor.groups)
                stack = partial(conventions.stack, shape.observation_space)
                self.steps = Steps(supervisor, table, journal, stack, copies, first_seeds)
                supervisor.before_release(self.steps.close)
                self.first_ready = FirstReady(supervisor, self.steps, table)
                self.own_pace = OwnPace(self.steps, self.first_ready, table)
                self.calls = Calls(supervisor, journal)
                resumer = Resumer(options, supervisor, journal, archive, plan, spaces)
                names = [description.name for description in self.descriptions]
                self._checkpoints = Checkpoints(supervisor, resumer, table, plan.autoreset, names, spaces)
                if device is not None:
                    supervisor.before_release(device.unpin)
                    device.pin([column for column in table.observations if column is not None])
                supervisor.serve(resumer, plan)

    def _open_table(self, plan: TablePlan) -> Table:
        """Check for room now.

        Pages are taken only when they are written to, and a lack of them is then a fatal signal.
        """
        try:
            table = self.supervisor.backend.open_table(plan)
            if table.least_bytes > (room := table.file.room()):
                raise OSError(
                    f"they need {table.least_bytes / 1e6:,.0f} MB, and there is room for {room / 1e6:,.0f} MB"
                )
        except (OSError, OverflowError, MemoryError) as error:
            where = ""
            if os.name == "posix" and portable():
                where = " On this system it lies in the temporary folder, which TMPDIR chooses."
            raise SafeVecError(
                f"there is not enough shared memory for these environments: {error}. Use fewer environments or smaller "
                f"observations, or raise the memory limit.{where}"
            ) from error
        return table

    def save(self, first_ready: bool = False) -> dict[str, Any]:
        """Return a checkpoint of every environment. It asks for no step, and so changes nothing."""
        self.supervisor.wait(self.supervisor.requests.steps)
        if self.steps.never_reset():
            raise MisuseError("there is no state before the first reset. Call reset().")
        snapshots = self.calls.call(Access.SNAPSHOT, "state_dict", self.rows.envs)
        return self._checkpoints.save(snapshots, self.first_ready.with_learner().tolist() if first_ready else None)

    def load(self, state: Mapping[str, Any]) -> int:
        """Go on from a checkpoint. Return a ticket, with which the caller reads and collects the current results."""
        checkpoint = self._checkpoints.read(state)
        ticket = self.steps.begin_load(partial(self._checkpoints.load, checkpoint))
        self.steps.finish(ticket)
        return ticket


def _plan(options: Options, conventions: Conventions, shape: Shape, copies: bool) -> StepPlan:
    table = TablePlan(
        shape.rows.counts,
        Layout(shape.observation_space),
        Layout(shape.action_space),
        shape.rows.grouped,
        lends=copies and options.backend == "local" and not portable(),
        checksums=options.on_crash == "resume",
    )
    return StepPlan(table, conventions.autoreset, float(options.crash_reward), conventions.vector_rewards)
