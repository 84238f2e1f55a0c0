"""Sets a vector's workers to stepping, once its adapter has chosen the spaces."""

import gymnasium

from safevec._options import Options
from safevec._supervisor.supervisor import Supervisor
from safevec._system.host import portable
from safevec._system.interrupts import signals_held
from safevec._transport.layout import Layout
from safevec._transport.messages import Autoreset, Description, StepPlan
from safevec._transport.table import TablePlan
from safevec._vector.batch import StackLeaf
from safevec._vector.steps import Steps


def start_stepping(
    supervisor: Supervisor,
    options: Options,
    descriptions: list[Description],
    spaces: tuple[gymnasium.Space, gymnasium.Space],
    autoreset: Autoreset,
    stack: StackLeaf,
) -> Steps:
    """``spaces`` are those of one row's observation and action."""
    lends = options.copy and options.backend == "local" and not portable()
    plan = TablePlan(tuple(each.rows for each in descriptions), Layout(spaces[0]), Layout(spaces[1]), lends)
    with signals_held():
        table = supervisor.backend.open_table(plan)
        steps = Steps(supervisor, table, stack, options.copy, options.seed)
        supervisor.begin_serving(StepPlan(plan, autoreset, float(options.crash_reward)))
    return steps
