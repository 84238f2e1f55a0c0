"""Attributes and methods of a worker's environments."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from safevec._system.shared_file import Bytes
from safevec._system.status import PHASE, POSITION
from safevec._transport.messages import Access, Build, Call, CallOf, Changed, Phase, Rendered
from safevec._transport.records import RecordWriter
from safevec._worker.access import perform
from safevec._worker.environments import Environments
from safevec._worker.layers import find
from safevec._worker.parent import Parent
from safevec._worker.stepper import Stepper

_READS = (Access.METHOD, Access.METHOD_OR_GET, Access.GET, Access.GET_UNLESS_METHOD)
_SETS = (Access.SET_OUTERMOST, Access.SET_WHERE_FOUND)
_CALL, _RENDER = int(Phase.CALL), int(Phase.RENDER)


class Caller:
    def __init__(self, environments: Environments, parent: Parent, build: Build, stepper: Stepper) -> None:
        self._environments, self._parent, self._revived = environments, parent, stepper.revived
        self._status, self._first = environments.status, environments.indices.start
        self._mailboxes, self._replay_methods = parent.requests.mailboxes, build.replay_methods
        self._call_box, self._reply_box = (
            parent.requests.call_box(build.worker),
            parent.requests.reply_box(build.worker),
        )
        self._muted = {identity.env for identity in build.identities if not identity.renders}
        self._crashed_in_render = {identity.env for identity in build.identities if identity.render_crashes}
        self._writer = RecordWriter(parent.requests.replies, self._encode)
        self._message, self._name = bytearray(), ""
        self._entries: list[tuple[CallOf, Call]] = []
        self._not_replayed: set[Changed] = set()

    def serve(self, word: int, positions: Sequence[int]) -> None:
        try:
            self._status[PHASE] = _CALL
            message = self._mailboxes.read(self._call_box)
            if message != self._message:  # MaskablePPO sends the same bytes before every step
                self._entries = [(entry, Call.read(entry.call)) for entry in pickle.loads(message)]
                self._message = message
            values = {}
            for entry, call in self._entries:
                for env, key in zip(entry.envs, entry.keys):  # noqa: B905
                    values[key] = self._call(env, entry, call)
            self._writer.write(self._reply_box, values, "the reply")
            for entry, call in self._entries:
                if call.args or call.kwargs or call.name in self._replay_methods or values[entry.keys[0]] is None:
                    self._note_change(entry, call, word)
        except BaseException as error:
            self._parent.report(error)

    def _call(self, env: int, entry: CallOf, call: Call) -> Any:
        position = self._status[POSITION] = env - self._first
        if call.name != self._name:
            self._name = call.name
            self._environments.status_page.record_call(call.name)
        reads, changes = call.access in _READS, bool(call.args or call.kwargs)
        rendering = reads and call.name == "render"
        if rendering and env in self._muted:
            return None
        revived = self._revived.get(position)
        if revived is not None and revived.ever_reset and reads:
            self._status[PHASE] = Phase.RESET
            revived.begin()
        self._status[PHASE] = _RENDER if rendering else _CALL
        value = perform(self._environments.envs[position], Call.read(entry.call) if changes else call)
        if changes:
            self._environments.save_statistics(position)
            if revived is not None:
                revived.begin_again()
        if rendering and env in self._crashed_in_render:
            self._crashed_in_render.remove(env)
            self._parent.send(Rendered(env))
        # Neighbours may share one buffer, as their renderers often do.
        return value.copy("K") if isinstance(value, np.ndarray) else value

    def _encode(self, values: dict[str, Any], name: str) -> list[Bytes]:
        encode = self._parent.encoder.encode
        try:
            return encode(values, name)
        except TypeError:
            for entry, call in self._entries:
                for env, key in zip(entry.envs, entry.keys, strict=True):
                    encode(values[key], f"environment {env}: the value of {call.name!r}")
            raise

    def _note_change(self, entry: CallOf, call: Call, word: int) -> None:
        """Tell the trainer what a successor must be told again, or will lack."""
        if call.access in _SETS or call.name in self._replay_methods:
            self._parent.send(Changed(entry.envs, call.name, (call.access.value, call.name), entry.call, word=word))
        elif call.name == "set_wrapper_attr" and call.args:
            key = Access.SET_WHERE_FOUND.value, call.args[0]
            self._parent.send(Changed(entry.envs, call.name, key, entry.call, word=word))
        elif call.args or call.kwargs or self._is_command(entry.envs[0], call):
            change = Changed(entry.envs, call.name, had_arguments=bool(call.args or call.kwargs))
            if change not in self._not_replayed:
                self._not_replayed.add(change)
                self._parent.send(change)

    def _is_command(self, env: int, call: Call) -> bool:
        """A method that takes nothing and gives nothing is there to change something, such as ``next_level``."""
        if call.access not in (Access.METHOD, Access.METHOD_OR_GET) or call.name in ("render", "reset", "close"):
            return False
        return callable(find(self._environments.envs[env - self._first], call.name))
