"""Encodes a worker's records, and says which value is to blame when that fails."""

from collections.abc import Iterator
from typing import Any

from safevec._errors import BadTypeError
from safevec._transport.channel import WorkerChannel
from safevec._transport.codec import ReplyEncoder
from safevec._transport.messages import Built, Ended, Notice, Results, TaskDone


class Outbox:
    def __init__(self, channel: WorkerChannel) -> None:
        self._channel = channel
        self._encoder = ReplyEncoder()
        self._topics: set[str] = set()
        self.refresh = self._encoder.refresh

    def post(self, record: Any) -> None:
        try:
            chunks = self._encoder.encode(record)
        except Exception:
            for name, value in _parts(record):
                self.require_picklable(name, value)
            raise
        self._channel.post(chunks)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.post(Notice(topic, text))

    def require_picklable(self, name: str, value: Any) -> None:
        try:
            self._encoder.encode(value)
        except Exception as error:
            for key, part in value.items() if isinstance(value, dict) else ():
                if part is not value:
                    self.require_picklable(f"{name}[{key!r}]", part)
            raise BadTypeError(
                f"{name} cannot be pickled ({error}), so it cannot leave the worker. "
                "Leave it out, or return plain data in its place."
            ) from error


def _parts(record: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(record, Ended):
        yield f"environment {record.env}: info", record.info
        yield f"environment {record.env}: the final observation", record.observation
    elif isinstance(record, Results):
        tables: dict[str, Any] = {"info": record.infos, "reset's info": record.reset_infos, "observation": record.loose}
        for name, table in tables.items():
            yield from ((f"environment {env}: {name}", value) for env, value in table.items())
    elif isinstance(record, TaskDone):
        yield f"the result of task {record.number}", record.result
    elif isinstance(record, Built):
        yield from (("an environment's spaces or metadata", entry._asdict()) for entry in record.descriptions)
