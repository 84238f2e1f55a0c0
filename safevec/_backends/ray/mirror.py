"""What crosses between the trainer's copy of the shared memory and a node's.

Requests go out with their inputs, and answers come back with their results. Each carries the values of its counters,
which are stored last, so applying one twice is harmless.
"""

from typing import Any, NamedTuple

import numpy as np

from safevec._transport.requests import Requests, slot_of
from safevec._transport.table import WRITTEN, Results, Table


class Inputs(NamedTuple):
    """Some environments' requests, with their actions and the arguments of their resets."""

    envs: np.ndarray
    requests_of_envs: np.ndarray
    action_types: np.ndarray
    actions: list[Any]
    messages: dict[int, bytearray]  # by mailbox


class Outputs(NamedTuple):
    """Some environments' answers, with all that the table has for them."""

    envs: np.ndarray
    requests_of_envs: np.ndarray
    result_rows: np.ndarray
    results: Results
    final_rows: np.ndarray
    finals: Results
    marks: tuple[np.ndarray, np.ndarray]  # ``Table.ended`` and ``Table.crashed``
    start_requests: np.ndarray
    starts: dict[int, bytearray]  # by mailbox


class Message(NamedTuple):
    """A call, or the reply to one."""

    worker: int
    request: int
    content: bytearray
    schema_id: int = 0


class Mirror:
    """Copies requests and answers out of one machine's shared memory, and into another's. Both ends use it."""

    def __init__(self, requests: Requests) -> None:
        self.requests = requests
        self.table: Table | None = None

    def inputs(self, envs: np.ndarray) -> Inputs | None:
        """Return the latest requests of these environments."""
        if (table := self.table) is None or not len(envs):
            return None
        requests_of_envs = self.requests.steps.asked[envs]
        types = table.action_types[:, envs]
        rows = table.rows_of(envs)
        messages = table.request_messages(envs, requests_of_envs)
        return Inputs(
            envs, requests_of_envs, types, [raw if raw is None else raw[rows] for raw in table.actions], messages
        )

    def apply_inputs(self, inputs: Inputs | None) -> None:
        """Store what ``inputs`` returned on the other machine."""
        if (table := self.table) is None or inputs is None:
            return
        rows = table.rows_of(inputs.envs)
        table.action_types[:, inputs.envs] = inputs.action_types
        for raw, values in zip(table.actions, inputs.actions, strict=True):
            if raw is not None:
                raw[rows] = values
        for mailbox, message in inputs.messages.items():
            table.mailboxes.write(mailbox, [message])
        self.requests.steps.asked[inputs.envs] = inputs.requests_of_envs

    def outputs(self, envs: np.ndarray, everything: bool = False) -> Outputs | None:
        """Return the answers of these environments.

        ``everything`` adds what a successor may need of an unanswered request.
        """
        if (table := self.table) is None or not len(envs):
            return None
        requests_of_envs = self.requests.steps.answered[envs]
        rows = table.rows_of(envs)
        result_rows = table.result_rows_of(envs, slot_of(requests_of_envs))
        if everything:
            result_rows = np.concatenate([rows, rows + table.rows])
        else:
            rows = rows[table.flags[result_rows] != WRITTEN]
        marks = table.ended[envs], table.crashed[envs]
        start_requests = table.start_requests[envs]
        positions, which = (start_requests > 0 if everything else start_requests == requests_of_envs[:, None]).nonzero()
        mailboxes = (
            table.start_mailboxes(env)[each] for env, each in zip(envs[positions].tolist(), which.tolist(), strict=True)
        )
        results = table.copy_out(result_rows)
        finals = table.copy_finals_out(rows)
        starts = {mailbox: table.mailboxes.read(mailbox) for mailbox in mailboxes}
        return Outputs(envs, requests_of_envs, result_rows, results, rows, finals, marks, start_requests, starts)

    def apply_outputs(self, outputs: Outputs | None) -> None:
        """Store what ``outputs`` returned on the other machine."""
        if (table := self.table) is None or outputs is None:
            return
        table.copy_in(outputs.result_rows, outputs.results)
        table.copy_finals_in(outputs.final_rows, outputs.finals)
        table.ended[outputs.envs], table.crashed[outputs.envs] = outputs.marks
        for mailbox, start in outputs.starts.items():
            table.mailboxes.write(mailbox, [start])
        table.start_requests[outputs.envs] = outputs.start_requests
        self.requests.steps.answered[outputs.envs] = outputs.requests_of_envs

    def call(self, worker: int) -> Message:
        """Return a worker's latest call."""
        requests = self.requests
        return Message(
            worker, requests.calls.asked.item(worker), requests.mailboxes.read(requests.call_mailbox(worker))
        )

    def apply_call(self, call: Message) -> None:
        """Store what ``call`` returned on the other machine."""
        self.requests.put_call(call.worker, [call.content])
        self.requests.calls.asked[call.worker] = call.request

    def reply(self, worker: int) -> Message:
        """Return a worker's latest reply."""
        requests = self.requests
        request = requests.calls.answered.item(worker)
        mailbox = requests.reply_mailbox(worker)
        return Message(worker, request, requests.mailboxes.read(mailbox), requests.replies.schema_ids.item(mailbox))

    def apply_reply(self, reply: Message) -> None:
        """Store what ``reply`` returned on the other machine."""
        mailbox = self.requests.reply_mailbox(reply.worker)
        self.requests.mailboxes.write(mailbox, [reply.content])
        self.requests.replies.schema_ids[mailbox] = reply.schema_id
        self.requests.calls.answered[reply.worker] = reply.request
