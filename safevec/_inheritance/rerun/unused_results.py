"""Tells whether the user's code can go on without a call that a rerun has refused, with nothing invented.

That is so if the code throws the result away, as a line ``os.system("mkdir out")`` does, and would not have caught an
error. The call must then have returned in the trainer, which would otherwise have ended.
"""

import dis
import sys
from types import CodeType, FrameType

from safevec._inheritance.own_modules import is_own

_ENDING = {"POP_TOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST"}


def can_go_on(caller: FrameType, runner: CodeType) -> bool:
    """Return whether there is more to do after ``caller``'s call. ``runner`` is the function that runs a statement."""
    following = [each.opname for each in dis.get_instructions(caller.f_code) if each.offset > caller.f_lasti]
    if following[:1] != ["POP_TOP"] or not is_own(caller.f_code.co_filename):
        return False
    frames = []
    frame: FrameType | None = caller
    while frame is not None and frame.f_code is not runner:
        frames.append(frame)
        frame = frame.f_back
    is_end_of_the_statement = len(frames) == 1 and _ENDING.issuperset(following)
    return not is_end_of_the_statement and not any(map(_may_catch_an_error, frames))


def _may_catch_an_error(frame: FrameType) -> bool:
    """Return whether this frame stands in a ``try`` or a ``with``. Python 3.10 only tells whether its code has one."""
    if sys.version_info < (3, 11):
        return any(each.opname in ("SETUP_FINALLY", "SETUP_WITH") for each in dis.get_instructions(frame.f_code))
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(each.start <= frame.f_lasti < each.end for each in handlers)
