"""``breakpoint()`` in a worker, which has no terminal. pdb runs here, and talks through the trainer."""

import pdb
from contextlib import ExitStack
from types import FrameType
from typing import Any

from safevec._transport.messages import Limit, Prompt, Typed
from safevec._worker.parent import Parent


class _Console:
    """Stands in for pdb's input and output, and passes both through the trainer."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._text = ""

    def write(self, text: str) -> None:
        """Keep the text for the next prompt."""
        self._text += text

    def flush(self) -> None:
        """Do nothing, since what was written goes with the next prompt."""

    def readline(self) -> str:
        """Show the user what was written, and return their answer."""
        text = self._text
        self._text = ""
        self._parent.send(Prompt(text))
        return f"{self._parent.receive(Typed).line}\n"


class Debugger(pdb.Pdb):
    """A pdb that keeps the trainer's terminal until it continues, or until the environment's call returns."""

    def __init__(self, parent: Parent) -> None:
        console: Any = _Console(parent)
        super().__init__(stdin=console, stdout=console, skip=["safevec.*"], nosigint=True)
        self._parent = parent
        self._turn = ExitStack()

    def interaction(self, *arguments: Any) -> None:  # type: ignore[override]
        """Wait until no other worker is at a prompt, and then talk to the user."""
        self._turn.enter_context(self._parent.turn(Limit.DEBUGGING))
        super().interaction(*arguments)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        """Stop debugging where the environment's code returns into safevec's."""
        super().user_return(frame, return_value)
        if frame.f_back is None or frame.f_back.f_globals.get("__name__", "").startswith("safevec."):
            self.set_continue()

    def set_continue(self) -> None:
        """Continue, and let another worker have the terminal."""
        super().set_continue()
        self._turn.close()

    def set_quit(self) -> None:
        """Quit, and let another worker have the terminal."""
        super().set_quit()
        self._turn.close()
