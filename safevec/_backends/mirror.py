"""What crosses between the trainer's copy of the shared memory and a node's.

Requests go out with their inputs, and answers come back with their results. Each carries the words of its counters,
which are stored last, so applying one twice is harmless.
"""

from typing import Any, NamedTuple

import numpy as np

from safevec._transport.requests import SLOT, Requests
from safevec._transport.table import WRITTEN, Results, Table


class Inputs(NamedTuple):
    envs: np.ndarray
    words: np.ndarray
    action_types: np.ndarray
    actions: list[Any]
    messages: dict[int, bytearray]  # by box


class Outputs(NamedTuple):
    envs: np.ndarray
    words: np.ndarray
    places: np.ndarray
    results: Results
    final_rows: np.ndarray
    finals: Results
    marks: tuple[np.ndarray, np.ndarray]  # ``Table.ended`` and ``Table.crashed``
    start_words: np.ndarray
    starts: dict[int, bytearray]  # by box


class Message(NamedTuple):
    """A call, or the reply to one."""

    worker: int
    word: int
    content: bytearray
    digest: int = 0


class Mirror:
    """The same code serves both ends."""

    def __init__(self, requests: Requests) -> None:
        self.requests = requests
        self.table: Table | None = None

    def inputs(self, envs: np.ndarray) -> Inputs | None:
        if (table := self.table) is None or not len(envs):
            return None
        words, types, rows = self.requests.steps.asked[envs], table.action_types[:, envs], table.rows_of(envs)
        messages = table.request_messages(envs, words)
        return Inputs(envs, words, types, [raw if raw is None else raw[rows] for raw in table.actions], messages)

    def apply_inputs(self, inputs: Inputs | None) -> None:
        if (table := self.table) is None or inputs is None:
            return
        rows = table.rows_of(inputs.envs)
        table.action_types[:, inputs.envs] = inputs.action_types
        for raw, values in zip(table.actions, inputs.actions, strict=True):
            if raw is not None:
                raw[rows] = values
        for box, message in inputs.messages.items():
            table.mailboxes.write(box, [message])
        self.requests.steps.asked[inputs.envs] = inputs.words

    def outputs(self, envs: np.ndarray, everything: bool = False) -> Outputs | None:
        """The answers of ``envs``. ``everything`` adds what a successor may need of a request that is unanswered."""
        if (table := self.table) is None or not len(envs):
            return None
        words, rows = self.requests.steps.answered[envs], table.rows_of(envs)
        places = table.places_of(envs, words & SLOT)
        if everything:
            places = np.concatenate([rows, rows + table.rows])
        else:
            rows = rows[table.flags[places] != WRITTEN]
        marks = table.ended[envs], table.crashed[envs]
        start_words = table.start_words[envs]
        positions, which = (start_words > 0 if everything else start_words == words[:, None]).nonzero()
        boxes = (
            table.start_boxes(env)[each] for env, each in zip(envs[positions].tolist(), which.tolist(), strict=True)
        )
        results, finals = table.copy_out(places), table.copy_finals_out(rows)
        starts = {box: table.mailboxes.read(box) for box in boxes}
        return Outputs(envs, words, places, results, rows, finals, marks, start_words, starts)

    def apply_outputs(self, outputs: Outputs | None) -> None:
        if (table := self.table) is None or outputs is None:
            return
        table.copy_in(outputs.places, outputs.results)
        table.copy_finals_in(outputs.final_rows, outputs.finals)
        table.ended[outputs.envs], table.crashed[outputs.envs] = outputs.marks
        for box, start in outputs.starts.items():
            table.mailboxes.write(box, [start])
        table.start_words[outputs.envs] = outputs.start_words
        self.requests.steps.answered[outputs.envs] = outputs.words

    def call(self, worker: int) -> Message:
        requests = self.requests
        return Message(worker, requests.calls.asked.item(worker), requests.mailboxes.read(requests.call_box(worker)))

    def apply_call(self, call: Message) -> None:
        self.requests.put_call(call.worker, [call.content])
        self.requests.calls.asked[call.worker] = call.word

    def reply(self, worker: int) -> Message:
        requests = self.requests
        word, box = requests.calls.answered.item(worker), requests.reply_box(worker)
        return Message(worker, word, requests.mailboxes.read(box), requests.replies.digests.item(box))

    def apply_reply(self, reply: Message) -> None:
        box = self.requests.reply_box(reply.worker)
        self.requests.mailboxes.write(box, [reply.content])
        self.requests.replies.digests[box] = reply.digest
        self.requests.calls.answered[reply.worker] = reply.word
