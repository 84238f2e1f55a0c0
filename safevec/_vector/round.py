"""What one call to many environments has brought."""

from typing import Any

from safevec._transport.messages import Ended


class Round:
    """The tables are by environment, and leave out empty infos. Doors only read them."""

    __slots__ = ("copied", "ended", "errors", "infos", "reset_infos", "slot", "values")

    def __init__(self, slot: int | None) -> None:
        self.slot = slot
        self.infos: dict[int, dict[str, Any]] = {}
        self.reset_infos: dict[int, dict[str, Any]] = {}
        self.ended: list[Ended] = []
        self.values: dict[int, list[Any]] = {}
        self.errors: dict[int, BaseException] = {}
        self.copied: list[Any] | None = None
