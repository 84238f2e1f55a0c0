"""Sets a vector's workers to stepping, once its adapter has chosen the spaces."""

import os
from collections.abc import Sequence
from typing import Protocol

import gymnasium
import numpy as np

from safevec._errors import SafeVecError
from safevec._options import Options
from safevec._supervisor.supervisor import Supervisor
from safevec._system.host import portable
from safevec._system.interrupts import signals_held
from safevec._transport.codec import encode
from safevec._transport.journal import Journal
from safevec._transport.layout import Layout
from safevec._transport.messages import Autoreset, StepPlan
from safevec._transport.table import Table, TablePlan
from safevec._vector.batch import StackLeaf
from safevec._vector.rows import Rows
from safevec._vector.steps import Steps


class Device(Protocol):
    """Where observations go. If it ``copies`` them, they need no copy before."""

    copies: bool

    def pin(self, columns: Sequence[np.ndarray]) -> None: ...

    def unpin(self) -> None: ...


def start_stepping(
    supervisor: Supervisor,
    options: Options,
    rows: Rows,
    spaces: tuple[gymnasium.Space, gymnasium.Space],
    autoreset: Autoreset,
    stack: StackLeaf,
    device: Device | None = None,
    vector_rewards: bool = False,
) -> Steps:
    """``spaces`` are those of one row's observation and action."""
    copy = options.copy and not (device is not None and device.copies)
    lends = copy and options.backend == "local" and not portable()
    plan = TablePlan(
        rows.counts, Layout(spaces[0]), Layout(spaces[1]), rows.grouped, lends, options.on_crash == "resume"
    )
    if options.recordings is not None:
        supervisor.archive.stepping = encode(tuple(spaces)), rows.counts, rows.grouped, autoreset.value, vector_rewards
    first_seeds = None if options.seed is None else [options.seed + offset for offset in rows.seed_offsets]
    with signals_held():
        table = _open_table(supervisor, plan)
        journal = supervisor.history.journal = Journal(table, supervisor.requests, supervisor.groups)
        steps = Steps(supervisor, table, journal, stack, copy, first_seeds)
        if device is not None:
            supervisor.before_release(device.unpin)
            device.pin([column for column in table.observations if column is not None])
        supervisor.begin_serving(StepPlan(plan, autoreset, float(options.crash_reward), vector_rewards))
    return steps


def _open_table(supervisor: Supervisor, plan: TablePlan) -> Table:
    """Pages are taken only when they are written to, and a lack of them is then a fatal signal."""
    try:
        table = supervisor.backend.open_table(plan)
        if table.least_bytes > (room := table.file.room()):
            raise OSError(f"they need {table.least_bytes / 1e6:,.0f} MB, and there is room for {room / 1e6:,.0f} MB")
    except (OSError, OverflowError, MemoryError) as error:
        where = " On this system it lies in the temporary folder, which TMPDIR chooses." * (
            os.name == "posix" and portable()
        )
        raise SafeVecError(
            f"there is not enough shared memory for these environments: {error}. Use fewer environments or smaller "
            f"observations, or raise the memory limit.{where}"
        ) from error
    return table
