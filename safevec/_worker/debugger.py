"""``breakpoint()`` in a worker, which has no terminal. pdb runs here, and talks through the trainer."""

import pdb
from contextlib import ExitStack
from types import FrameType
from typing import Any

from safevec._transport.messages import Limit, Prompt, Typed
from safevec._worker.parent import Parent


class _Console:
    def __init__(self, parent: Parent) -> None:
        self._parent, self._text = parent, ""

    def write(self, text: str) -> None:
        self._text += text

    def flush(self) -> None:
        """What was written goes with the next prompt."""

    def readline(self) -> str:
        text, self._text = self._text, ""
        self._parent.send(Prompt(text))
        return f"{self._parent.receive(Typed).line}\n"


class Debugger(pdb.Pdb):
    """It keeps the terminal until it continues, or the environment's call returns."""

    def __init__(self, parent: Parent) -> None:
        console: Any = _Console(parent)
        super().__init__(stdin=console, stdout=console, skip=["safevec.*"], nosigint=True)
        self._parent, self._turn = parent, ExitStack()

    def interaction(self, *arguments: Any) -> None:  # type: ignore[override]
        self._turn.enter_context(self._parent.turn(Limit.DEBUGGING))
        super().interaction(*arguments)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        super().user_return(frame, return_value)
        if frame.f_back is None or frame.f_back.f_globals.get("__name__", "").startswith("safevec."):
            self.set_continue()

    def set_continue(self) -> None:
        super().set_continue()
        self._turn.close()

    def set_quit(self) -> None:
        super().set_quit()
        self._turn.close()
