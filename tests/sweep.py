"""Raises a real signal at each point of a call where Python could run its handler."""

import dis
import inspect
import itertools
import os
import signal
import sys
from collections import Counter
from contextlib import contextmanager

import safevec
from safevec._system import interrupts
from tests.support import no_garbage_collection

PACKAGE = os.path.dirname(safevec.__file__)
BACKWARD_JUMPS = {code for name, code in dis.opmap.items() if "BACKWARD" in name or name == "JUMP_ABSOLUTE"}
ALARM = getattr(signal, "SIGALRM", signal.SIGTERM)  # Windows has none
HELD_STRIDE = 150  # all points at which signals are held end alike, so only some are tried


class Alarm(TimeoutError, ValueError, TypeError, RuntimeError, LookupError):
    """A handler's exception, of every type that safevec or a library might catch."""


def raise_alarm(number, frame):
    raise Alarm


@contextmanager
def alarms_raise():
    before = signal.signal(ALARM, raise_alarm), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
        assert signal.getsignal(ALARM) is raise_alarm
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(ALARM, before[0])
        signal.signal(signal.SIGINT, before[1])


class Tripwire:
    """Counts function entries, returns from C and turns of loops. A waiting loop counts only twice."""

    def __init__(self, point, number):
        self.left, self.number, self.visits, self.held = point, number, Counter(), itertools.count()

    def visit(self, frame, event):
        place = frame.f_code, frame.f_lasti, event
        self.visits[place] += 1
        if self.visits[place] <= 2 and (interrupts._holder is None or not next(self.held) % HELD_STRIDE):
            self.left -= 1
            if not self.left:
                self.place = f"{frame.f_code.co_name}, line {frame.f_lineno}, {event}"
                signal.raise_signal(self.number)

    def profile(self, frame, event, argument):
        # Closing a generator looks like an entry, and Python itself would swallow the exception.
        entry = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (entry or event == "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            self.visit(frame, event)
        elif entry and frame.f_back and frame.f_back.f_code.co_filename.startswith(PACKAGE):
            self.visit(frame.f_back, frame.f_code)  # a library's, perhaps through C code that clears exceptions

    def trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and frame.f_code.co_code[frame.f_lasti] in BACKWARD_JUMPS:
            self.visit(frame, event)
        return self.trace


def interrupted(call, point, number=ALARM):
    """Whether ``call`` has so many points. If it has, the handler's exception must come out of it as itself."""
    wire = Tripwire(point, number)
    try:
        with no_garbage_collection():  # Python swallows exceptions in its callbacks
            try:
                sys.settrace(wire.trace)
                sys.setprofile(wire.profile)
                call()
            finally:
                sys.setprofile(None)
                sys.settrace(None)
    except (Alarm, KeyboardInterrupt):
        return True
    assert wire.left > 0, f"the exception from point {point} ({wire.place}) was swallowed"
    return False


def sweep(call, check, prepare=lambda: None, stride=1, number=ALARM):
    """``check(hit)`` must hold after each interrupted ``call``."""
    misses = 0
    with alarms_raise():
        for point in itertools.count(1, stride):
            prepare()
            hit = interrupted(call, point, number)
            try:
                check(hit)
            except Exception as error:
                raise AssertionError(f"after a signal at point {point}") from error
            misses = 0 if hit else misses + 1
            if misses == 2:  # the number of points varies a little with timing
                break
    assert point > 3 * stride
