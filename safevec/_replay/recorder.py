"""Leaves the state at each episode's start in the table. The trainer's journal has the rest of the recording.

With ``on_crash="resume"``, an environment with any code of the user's gets a whole snapshot at every reset. Otherwise
that happens at ever longer intervals, and the resets in between save only a ``WatchList``.
"""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium

from safevec._inheritance.carried import global_generators
from safevec._replay import outputs
from safevec._replay.recording import NOT_RECORDED, FirstReset, Path, Snapshot
from safevec._replay.state import snapshot
from safevec._replay.state.tracker import Trackers, checksums_at
from safevec._replay.state.watch import MOST_WATCHED_BYTES, WatchList
from safevec._transport.codec import encode
from safevec._transport.table import Table
from safevec._worker import wrapper_state
from safevec._worker.drivers.rows import Beginning
from safevec._worker.environments import Environments
from safevec._worker.layers import all_layers, innermost, layers_of
from safevec._worker.parent import Outbox

GLOBALS = "the global random generators"
_LONGEST_GAP = 4096  # At most so many resets pass between two snapshots.
_PASS_RESETS_ON = ("gymnasium.", "pettingzoo.", "stable_baselines3.common.monitor")


class _NoticingReset:
    """Replaces the innermost ``reset``, to see whether a wrapper calls it.

    SB3's ``AtariWrapper`` is reset after each lost life without restarting the game. Such a reset is recorded as part
    of the running episode.
    """

    def __init__(self, method: Any) -> None:
        self.__wrapped__ = method
        self.was_called = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


class Recorders:
    """The ``Recorder`` of a worker's step server. It passes each call on to the recorder of one environment."""

    def __init__(self, environments: Environments, trackers: Trackers, table: Table, outbox: Outbox) -> None:
        self._each = [
            _Recorder(environments, local_index, trackers, table, outbox)
            for local_index in range(len(environments.envs))
        ]
        self._trackers = trackers
        self._neighbours = environments.contexts[0].index, environments.contexts[-1].index + 1

    def before_reset(self, local_index: int, arguments: dict[str, Any]) -> None:
        """Look at the environment as it is just before a reset."""
        self._each[local_index].before_reset(arguments)

    def after_reset(self, local_index: int, beginning: Beginning) -> None:
        """Find out whether that reset began a new episode."""
        self._each[local_index].after_reset(beginning)

    def commit(self, local_index: int, request: int) -> None:
        """Publish the start, since the episode's first result is in the table."""
        self._each[local_index].commit(request)

    def invalidate(self, local_index: int, request: int) -> None:
        """Say that the episode cannot be replayed, since an exception has left it in an unknown state."""
        self._each[local_index].invalidate(request)

    def snapshot(self, local_index: int) -> bytes:
        """Return the pickled ``Snapshot`` of one environment, for a checkpoint."""
        tracker = self._trackers.each[local_index]
        values = tracker.look(thoroughly=True)
        changes = tracker.changes(values)
        not_carried = dict(tracker.not_carried)
        if self._each[local_index].resets > 1:  # The first episode's replay leaves even hidden state as it was.
            not_carried.update(dict.fromkeys(tracker.lost_by_a_checkpoint(changes, values)))
        changed = [entry.path for entry in changes.entries if tracker.has_changed(entry.path, values[entry.path])]
        shared = [tracker.name_of(path) for path in self._trackers.shared_among(changed, values)]
        self._trackers.look_for_use_of_globals()
        taken = Snapshot(
            entries=list(map(tuple, changes.entries)),
            not_carried=tuple(not_carried),
            global_generators=global_generators.save(),
            shared=(*shared, GLOBALS) if self._trackers.use_globals else tuple(shared),
            neighbours=self._neighbours,
            monitor_files=outputs.read_files_of(all_layers(tracker.env)),
            origin=tracker.origin,
            remade=checksums_at(changes.doubtful, values),
        )
        return pickle.dumps(tuple(taken), 5)


class _Recorder:
    """Records the starts of one environment's episodes, in the form that ``Start.read`` decodes."""

    def __init__(
        self, environments: Environments, local_index: int, trackers: Trackers, table: Table, outbox: Outbox
    ) -> None:
        self._index = environments.contexts[local_index].index
        self._env = environments.envs[local_index]
        self._seed: Callable[[], int | None] = lambda: environments.contexts[local_index].seed
        self._build = environments.builds[local_index]
        self._trackers = trackers
        self._tracker = trackers.each[local_index]
        self._outbox = outbox
        self._must_be_exact = table.plan.checksums
        self._start_requests = table.start_requests[self._index].data
        self._mailboxes = table.start_mailboxes(self._index)
        self._put = table.mailboxes.put
        self.resets = 0 if self._tracker.origin is None else 2  # A replay has reset it, perhaps more than once.
        self._next_search = 0
        self._plan: _Plan | None = None
        self._pending = b""  # This is the start of the reset that is under way.
        self._doubtful: dict[Path, Any] = {}
        self._start: bytes | None = None  # This is the start of an episode that the learner has not yet been given.

    def before_reset(self, arguments: dict[str, Any]) -> None:
        """Save the start. No error in here may stop the run, so it becomes the reason why there is no recording."""
        try:
            self._pending = self._save(arguments)
        except Exception as error:
            self._pending = NOT_RECORDED + f"the start of its episode could not be recorded ({error!r:.200})".encode()
            self._next_search = 0
        if self._plan is not None and self._plan.noticing is not None:
            self._plan.noticing.was_called = False

    def _save(self, arguments: dict[str, Any]) -> bytes:
        plan = self._plan
        if plan is not None and plan.watch_list is not None and self.resets < self._next_search:
            try:
                start = plan.watching_header + self._body(arguments, None, plan.watch_list.read() + plan.read_known())
            except Exception:  # A watched value has gone, or can no longer be pickled.
                pass
            else:
                if len(start) > plan.most_bytes:  # Something has grown, and may no longer be worth watching.
                    self._next_search = 0
                return start
        return self._save_after_snapshot(arguments)

    def _save_after_snapshot(self, arguments: dict[str, Any]) -> bytes:
        layers = all_layers(self._env)
        if isinstance(layers[-1], gymnasium.Env) and arguments.get("seed") is None:
            # The generator is made on first use, from entropy, which no replay could repeat.
            getattr(layers[-1], "np_random", None)
        is_search = self._plan is None or self._plan.watch_list is not None or self.resets >= self._next_search
        values = self._tracker.look(thoroughly=is_search and self._must_be_exact and self.resets > 0)
        changes = self._tracker.changes(values)
        self._doubtful = changes.doubtful
        if is_search or self._plan is None:
            self._trackers.look_for_use_of_globals()
            holders = (found.value for found in values.values() if found.role == snapshot.HOLDER)
            watch_list = None
            if not self._must_be_exact or all(map(snapshot.is_stock, holders)):
                watch_list = WatchList(self._tracker, values, changes, all_changes=self._must_be_exact)
            self._plan = _Plan(self._env, watch_list, self._header)
            # What only a reset changes can first be seen before the third one. After that, searches get ever rarer.
            self._next_search = self.resets + (1 if self.resets < 2 else min(8 * self.resets, _LONGEST_GAP))
        header = self._header(self._plan.wrapper_keys, [], is_first=self._tracker.origin is None)
        start = header + self._body(arguments, list(map(tuple, changes.entries)), self._plan.read_known())
        self._plan.most_bytes = 2 * len(start) + MOST_WATCHED_BYTES
        return start

    def _header(self, wrapper_keys: list[Any], watched: list[Any], is_first: bool = False) -> bytes:
        header = {
            "build": self._build,
            "wrapper attributes": wrapper_keys,
            "watched": watched,
            "is first": is_first,
            "uses globals": self._trackers.use_globals,
        }
        return pickle.dumps(header, 5)

    def _body(self, arguments: dict[str, Any], entries: list[Any] | None, values: list[Any]) -> bytes:
        saves_globals = self._trackers.use_globals or entries is not None
        body = (
            encode(arguments) if arguments and arguments.get("options") else arguments,
            global_generators.save() if saves_globals else None,
            self._seed(),
            entries,
            values,
        )
        return pickle.dumps(body, 5)

    def after_reset(self, beginning: Beginning) -> None:
        """Keep the start, unless the reset only went on, or left some rows of a batch alone."""
        doubtful = self._doubtful
        self._doubtful = {}
        noticing = None if self._plan is None else self._plan.noticing
        if self._plan is not None and noticing is not None and innermost(self._env) is not self._plan.core:
            noticing = None  # A wrapper has built a new environment.
            self._next_search = 0
        if None in beginning or (noticing is not None and not noticing.was_called):
            return
        self.resets += 1
        self._start = self._pending
        if self._start.startswith(NOT_RECORDED):
            return
        if self._tracker.origin is None:
            self._note_first_reset(self._start)
            return
        replaced = self._tracker.note_survivors(doubtful) if doubtful else []
        if self._tracker.not_carried or replaced:
            self._start += pickle.dumps(tuple(self._tracker.not_carried), 5)
        if replaced:
            with suppress(Exception):  # The next snapshot meets the same error, and gives it as its reason.
                self._start += pickle.dumps(checksums_at(replaced, self._tracker.look()), 5)

    def _note_first_reset(self, start: bytes) -> None:
        try:
            self._tracker.note_first_reset(start)
        except Exception as error:
            self._start = NOT_RECORDED + f"the start of its episode could not be recorded ({error!r:.200})".encode()
        if self._tracker.origin is not None:
            self._outbox.send(FirstReset(self._index, self._tracker.origin))

    def commit(self, request: int) -> None:
        """Write the start over the older of the two. The newer one is needed until this request is answered."""
        if self._start is not None:
            older = int(self._start_requests[0] > self._start_requests[1])
            self._put(self._mailboxes[older], self._start)
            self._start_requests[older] = request
            self._start = None

    def invalidate(self, request: int) -> None:
        """Replace both starts by the reason why there is none."""
        self._start_requests[0] = 0
        self._start_requests[1] = 0
        self._start = NOT_RECORDED + b"it had raised an exception in this episode"
        self.commit(request)


class _Plan:
    """What is saved at each reset, until the next search. ``header`` makes the first pickle of a start."""

    def __init__(self, env: Any, watch_list: WatchList | None, header: Callable[[list[Any], list[Any]], bytes]) -> None:
        layers = all_layers(env)
        attributes = wrapper_state.outliving_resets(layers)
        self.core = layers[-1]
        self.watch_list = watch_list
        self.wrapper_keys = [key for key, _ in attributes]
        self.watching_header = header(self.wrapper_keys, [] if watch_list is None else watch_list.watched)
        self.most_bytes = 0
        self._readers: list[Callable[[], Any]] = [partial(getattr, layer, name) for (_, name), layer in attributes]
        self._readers += [partial(os.path.getsize, file.fileno()) for _, file in wrapper_state.monitors(layers)]
        self.noticing: _NoticingReset | None = None
        if not all(str(type(wrapper).reset.__module__).startswith(_PASS_RESETS_ON) for wrapper in layers_of(env)[:-1]):
            if not isinstance(self.core.reset, _NoticingReset):
                self.core.reset = _NoticingReset(self.core.reset)
            self.noticing = self.core.reset

    def read_known(self) -> list[Any]:
        """Return the known attributes of wrappers, and then the size of each ``Monitor``'s file."""
        return [read() for read in self._readers]
