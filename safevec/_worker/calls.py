"""Serves method calls and attributes of a worker's environments."""

import functools
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from safevec._inheritance.functions import updates_an_attribute
from safevec._system.memory.shared_file import Bytes
from safevec._system.process.status import LOCAL_INDEX, PHASE
from safevec._transport.mailboxes import LARGE_MESSAGE
from safevec._transport.messages import Access, Build, Call, CallOf, Changed, Phase, Rendered
from safevec._transport.records import RecordWriter
from safevec._worker.environments import Environments
from safevec._worker.layers import find, layers_of, perform
from safevec._worker.parent import Parent
from safevec._worker.stepping.episodes import ServedEpisodes

_METHODS = (Access.METHOD, Access.METHOD_OR_GET)
_READS = (*_METHODS, Access.GET, Access.GET_UNLESS_METHOD)
_SETS = (Access.SET_OUTERMOST, Access.SET_WHERE_FOUND)
_CALL, _RENDER = int(Phase.CALL), int(Phase.RENDER)
_updates_an_attribute = functools.lru_cache(256)(updates_an_attribute)  # A learner may call a method at every step.


class Caller:
    """Makes the calls in a worker's mailbox, and tells the trainer of those that a successor would lack.

    ``snapshot`` takes a local index, and returns what a checkpoint keeps of that environment.
    """

    def __init__(
        self,
        environments: Environments,
        parent: Parent,
        build: Build,
        episodes: ServedEpisodes,
        snapshot: Callable[[int], Any],
        before_calls: Callable[[], None],
        after_change: Callable[[], None],
    ) -> None:
        requests = parent.requests
        self._environments = environments
        self._status = environments.status
        self._parent = parent
        self._episodes = episodes
        self._snapshot = snapshot
        self._before_calls = before_calls
        self._after_change = after_change
        self._first_index = build.envs.start
        self._replay_methods = build.replay_methods
        self._mailboxes = requests.mailboxes
        self._call_mailbox = requests.call_mailbox(build.worker)
        self._reply_mailbox = requests.reply_mailbox(build.worker)
        self._writer = RecordWriter(requests.replies, self._encode)
        self._not_rendering = {identity.env for identity in build.identities if not identity.renders}
        self._crashed_in_render = {identity.env for identity in build.identities if identity.render_crashes}
        self._reported_changes: set[Changed] = set()
        # MaskablePPO sends the same bytes before every step, so the latest message is kept in its decoded form.
        self._message = bytearray()
        self._calls: list[tuple[CallOf, Call]] = []
        self._updating: set[str] = set()  # These of the latest message's methods update an attribute.
        self._name = ""

    def serve(self, request: int, local_indices: Sequence[int]) -> None:
        """Make every call in the mailbox, and write the reply."""
        self._before_calls()
        try:
            self._status[PHASE] = _CALL
            message = self._mailboxes.read(self._call_mailbox)
            if message != self._message:
                self._calls = [(entry, Call.read(entry.call)) for entry in pickle.loads(message)]
                self._updating = {call.name for entry, call in self._calls if self._updates(entry.envs[0], call)}
                self._message = message
            values = {}
            for entry, call in self._calls:
                for env, key in zip(entry.envs, entry.keys):  # noqa: B905
                    values[key] = self._call(env, entry, call)
            self._writer.write(self._reply_mailbox, values, "the reply")
            for entry, call in self._calls:
                is_getter = values[entry.keys[0]] is not None and call.name not in self._updating
                if call.args or call.kwargs or call.name in self._replay_methods or not is_getter:
                    self._note_change(entry, call, request)
        except BaseException as error:
            self._parent.report(error)
        if len(self._message) > LARGE_MESSAGE:
            self._message = bytearray()
            self._calls = []

    def _call(self, env: int, entry: CallOf, call: Call) -> Any:
        local_index = env - self._first_index
        self._status[LOCAL_INDEX] = local_index
        if call.name != self._name:
            self._name = call.name
            self._environments.status_page.record_call(call.name)
        if call.access is Access.SNAPSHOT:
            return self._snapshot(local_index)
        is_read = call.access in _READS
        is_render = is_read and call.name == "render"
        if is_render and env in self._not_rendering:
            return None
        if is_read:
            self._episodes.before_read(local_index)
        self._status[PHASE] = _RENDER if is_render else _CALL
        has_arguments = bool(call.args or call.kwargs)
        value = perform(self._environments.envs[local_index], Call.read(entry.call) if has_arguments else call)
        if has_arguments:
            self._environments.save_statistics(local_index)
            self._episodes.after_change(local_index)
            self._after_change()
        if is_render and env in self._crashed_in_render:
            self._crashed_in_render.remove(env)
            self._parent.send(Rendered(env))
        # Neighbours may share one buffer, as their renderers often do.
        return value.copy("K") if isinstance(value, np.ndarray) else value

    def _encode(self, values: dict[str, Any], name: str) -> list[Bytes]:
        """Pickle the reply. If that fails, try each value alone, so that the error names the environment."""
        encode = self._parent.encoder.encode
        try:
            return encode(values, name)
        except TypeError:
            for entry, call in self._calls:
                for env, key in zip(entry.envs, entry.keys, strict=True):
                    encode(values[key], f"environment {env}: the value of {call.name!r}")
            raise

    def _note_change(self, entry: CallOf, call: Call, request: int) -> None:
        """Tell the trainer of a setting that a successor must repeat, or of a change that it will lack."""
        has_arguments = bool(call.args or call.kwargs)
        if call.access in _SETS or call.name in self._replay_methods:
            key = call.access.value, call.name
            self._parent.send(Changed(entry.envs, call.name, key, entry.call, request=request))
        elif call.name == "set_wrapper_attr" and has_arguments:
            attribute = call.args[0] if call.args else call.kwargs.get("name", "")
            key = Access.SET_WHERE_FOUND.value, attribute
            self._parent.send(Changed(entry.envs, call.name, key, entry.call, request=request))
        elif has_arguments or self._is_command(entry.envs[0], call):
            change = Changed(entry.envs, call.name)
            if change not in self._reported_changes:
                self._reported_changes.add(change)
                self._parent.send(change)

    def _updates(self, env: int, call: Call) -> bool:
        """Return whether this calls a method such as ``next_level``, which changes what it returns."""
        if call.args or call.kwargs or call.access not in _METHODS:
            return False
        layers = layers_of(self._environments.envs[env - self._first_index])
        methods = [getattr(type(layer), call.name, None) for layer in layers]  # On a class, no property runs.
        return any(type(method) is types.FunctionType and _updates_an_attribute(method) for method in methods)

    def _is_command(self, env: int, call: Call) -> bool:
        """A method that takes nothing, and is no getter, is there to change something."""
        if call.access not in _METHODS or call.name in ("render", "reset", "close"):
            return False
        return callable(find(self._environments.envs[env - self._first_index], call.name))
