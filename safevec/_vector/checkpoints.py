"""``state_dict`` and ``load_state_dict``. A state holds only what JSON could, so a default ``torch.load`` opens it."""

import base64
import pickle
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from safevec._errors import BadValueError, MisuseError
from safevec._supervisor.history import Saved
from safevec._supervisor.supervisor import Supervisor
from safevec._transport.codec import encode
from safevec._transport.messages import Autoreset
from safevec._transport.table import Table
from safevec._vector.steps import Steps

FORMAT_VERSION = 1
_FORMAT = "safevec state"


class Loading(NamedTuple):
    ticket: int
    with_learner: np.ndarray | None  # if it was saved among first-ready batches, the environments that recv had given


class Checkpoints:
    def __init__(self, supervisor: Supervisor, steps: Steps, autoreset: Autoreset) -> None:
        self._supervisor, self._steps, self._autoreset = supervisor, steps, autoreset

    def _describe(self, table: Table) -> dict[str, Any]:
        """What must be the same. Spaces themselves print differently from one version of Gymnasium to the next."""
        plan = table.plan
        return {
            "number of environments": len(plan.rows),
            "environments": self._supervisor.env_names,
            "rows": list(plan.rows),
            "autoreset mode": self._autoreset.value,
            **{
                name: [f"{leaf.name(name)} {leaf.shape} {leaf.dtype.name}" for leaf in layout.leaves]
                for name, layout in (("observations", plan.observations), ("actions", plan.actions))
            },
        }

    def save(self, streaming: bool = False) -> dict[str, Any]:
        table, counters = self._steps.settled_table(), self._supervisor.requests.steps
        if len(self._steps.never_reset()):
            raise MisuseError("there is no state before the first reset. Call reset().")
        saved = []
        for env in range(len(table.plan.rows)):
            results = [
                (table.observation(place), table.rewards.item(place), table.flags.item(place), table.info(place))
                for place in self._steps.results_of(np.array([env])).places.tolist()
            ]
            saved.append(self._supervisor.history.save(env, encode(results))._asdict())
        return {
            "format": _FORMAT,
            "version": FORMAT_VERSION,
            "of": self._describe(table),
            "with_learner": (counters.asked == counters.collected).nonzero()[0].tolist() if streaming else None,
            "content": base64.b64encode(zlib.compress(pickle.dumps(saved, 5), 1)).decode(),
        }

    def load(self, state: Any) -> Loading:
        """The caller then reads the results, and collects them."""
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise BadValueError(f"load_state_dict takes what safevec's state_dict() gave, not {state!r:.80}.")
        try:
            if state["version"] > FORMAT_VERSION:
                raise BadValueError(
                    f"this state has format version {state['version']}, and this safevec reads up to version "
                    f"{FORMAT_VERSION}. Upgrade safevec."
                )
            for name, own in self._describe(self._steps.settled_table()).items():
                if state["of"][name] != own:
                    raise BadValueError(
                        f"this state is of other environments: it has the {name} {state['of'][name]!r:.200}, and these "
                        f"have {own!r:.200}. Create them as they were when it was saved; n_workers may differ."
                    )
            content, with_learner = zlib.decompress(base64.b64decode(state["content"])), state["with_learner"]
        except BadValueError:
            raise
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise BadValueError(f"this state is cut short or damaged ({error!r}). Load an earlier one.") from None
        saved = [Saved(**each) for each in pickle.loads(content)]
        ticket = self._steps.begin_renewal(partial(self._supervisor.history.load, saved))
        self._steps.finish(ticket)
        return Loading(ticket, None if with_learner is None else np.array(with_learner, int))
