"""A worker's life: answer requests until told to close."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from safevec._system.blackbox import PHASE, POSITION
from safevec._system.process import Endpoints
from safevec._system.shared_file import Bytes
from safevec._transport.channel import Kind, WorkerChannel
from safevec._transport.codec import decode
from safevec._transport.messages import (
    Attach,
    Build,
    Built,
    Call,
    Failure,
    Phase,
    Reset,
    RunTasks,
    Setup,
    Step,
    Values,
)
from safevec._transport.spin import Spinner
from safevec._worker import failures, script
from safevec._worker.host import Host
from safevec._worker.outbox import Outbox
from safevec._worker.stepper import Stepper

if TYPE_CHECKING:
    from safevec._worker.tasks import TaskRunner

_IDLE = int(Phase.IDLE)
_ROUTINE, _CLOSE, _DONE, _STEP_AGAIN = map(int, (Kind.ROUTINE, Kind.CLOSE, Kind.DONE, Kind.STEP_AGAIN))
_MOST_ROUTINES = 256


def serve(endpoints: Endpoints) -> None:
    _Worker(endpoints).serve()


class _Worker:
    _stepper: Stepper  # once it is attached

    def __init__(self, endpoints: Endpoints) -> None:
        self._endpoints, self._words, self._pid = endpoints, endpoints.box.words, os.getpid()
        self._channel = WorkerChannel(endpoints.socket, endpoints.box.channel, endpoints.mailbox)
        self._outbox = Outbox(self._channel)
        self._host = Host(endpoints, self._outbox)
        self._runner: TaskRunner | None = None
        self._routines: dict[Bytes, Any] = {}
        self._handlers: dict[type, Callable[[Any], Any]] = {
            Setup: self._set_up,
            Build: self._build,
            Attach: self._attach,
            RunTasks: self._run_tasks,
        }

    def serve(self) -> None:
        receive, reply, post, words = self._channel.receive, self._channel.reply, self._outbox.post, self._words
        while (kind := receive()) != _CLOSE:
            try:
                if kind < _STEP_AGAIN:
                    self._handle(kind, self._channel.payload())
                elif (record := self._stepper.step_again(kind - _STEP_AGAIN)) is not None:
                    post(record)
                outcome = _DONE
            except BaseException as error:
                post(self._failure(error))
                outcome = Kind.FAILED
            words[PHASE] = _IDLE
            reply(outcome)
        self._close()

    def _handle(self, kind: int, payload: Bytes) -> None:
        handler, request = (kind == _ROUTINE and self._routines.get(payload)) or self._interpret(kind, payload)
        if (record := handler(request)) is not None:
            self._post(request, record)

    def _interpret(self, kind: int, payload: Bytes) -> tuple[Callable[[Any], Any], Any]:
        (request,) = decode(payload)
        meaning = self._handlers[type(request)], request
        if kind == _ROUTINE:
            if len(self._routines) >= _MOST_ROUTINES:
                self._routines.clear()
            self._routines[payload] = meaning
        return meaning

    def _post(self, request: Any, record: Any) -> None:
        try:
            self._outbox.post(record)
        except Exception:
            if isinstance(record, Values):
                for index, value in zip(request.envs, record.values, strict=True):
                    self._outbox.require_picklable(f"environment {index}: the value of {request.name!r}", value)
            raise

    def _build(self, build: Build) -> Built:
        self._channel.home_core = build.home_core
        return self._host.build(build)

    def _set_up(self, setup: Setup) -> None:
        self._channel.spinner = Spinner() if setup.spin and self._channel.ordered else None
        script.set_up(setup)

    def _attach(self, attach: Attach) -> None:
        self._channel.free_overflow()  # factories and spaces can be large
        if attach.parent_works_too:
            self._channel.home_core = None  # an even spread would leave it no room
        stepper = self._stepper = Stepper(self._host, attach, self._endpoints.shared, self._outbox)
        self._handlers.update({Step: stepper.step, Reset: stepper.reset, Call: stepper.call})

    def _run_tasks(self, request: RunTasks) -> Any:
        if self._runner is None:
            from safevec._worker.tasks import TaskRunner

            self._runner = TaskRunner(self._host, self._endpoints.shared, self._outbox)
        return self._runner.run(request)

    def _close(self) -> None:
        self._words[PHASE] = Phase.CLOSE
        for position, env in enumerate(self._host.envs):
            self._words[POSITION] = position
            try:
                env.close()
            except BaseException as error:
                self._outbox.post(self._failure(error))
        self._channel.reply(Kind.CLOSED)

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, SystemExit):
            self._exit(error, error.code)
        if os.getpid() != self._pid:  # a fork of the environment's must not answer in our place
            traceback.print_exception(error)
            os._exit(1)
        return failures.describe(error, Phase(self._words[PHASE]), self._words[POSITION])

    def _exit(self, error: BaseException, code: Any) -> NoReturn:
        """At once: an orderly exit would wait for the environment's threads and children."""
        if os.getpid() == self._pid:
            self._endpoints.box.record_stack("".join(traceback.format_exception(error)))
        with suppress(OSError, ValueError):
            if not isinstance(code, int | None):
                print(code, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code if isinstance(code, int) else int(code is not None))
