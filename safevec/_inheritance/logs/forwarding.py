"""The worker's half: runs the handlers that belong in the worker, and sends each record on to the trainer's."""

import copy
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from safevec._inheritance.logs.appending import flush_appended_files
from safevec._inheritance.logs.delivery import give_to_last_resort
from safevec._inheritance.logs.handlers import Handlers, Known, Place, depth_of, name_of_filter, reached_by, settings_of
from safevec._inheritance.logs.opened_once import spare_trainers_logs
from safevec._inheritance.logs.records import Logged, Prepared, changed_fields, exception_of, plain_fields, text_of
from safevec._inheritance.logs.twins import Origin, Twins, has_own_formatter, is_in_a_top_level, module_being_imported
from safevec._inheritance.rerun.confinement import is_rerunning
from safevec._system.imports import when_imported

# With one of these at the root, the user brings the records to the trainer.
_FORWARDING_HANDLERS = ("QueueHandler", "SocketHandler")


class _Done(NamedTuple):
    """What a worker's handlers have done with a record. See ``Logged`` for the fields."""

    handled: list[Place]
    prepared: dict[Place, Prepared]


class Forwarder:
    """Replaces a few functions of the module ``logging``. ``post`` sends the trainer a record, and never blocks."""

    def __init__(self, logging: Any, trainers: Handlers, known: Known, post: Callable[[Logged], None]) -> None:
        self._logging = logging
        self._trainers = trainers
        self._known = known
        self._post = post
        self._twins = Twins(trainers, known)
        self._pid = os.getpid()
        self._real_call_handlers = logging.Logger.callHandlers
        self._real_basic_config = logging.basicConfig
        # This was the root's level before a ``basicConfig`` in this process alone set one for a log of its own.
        self._trainers_root_level: int | None = None
        # For the handlers in this process, this level stands for the root's. See ``_keep_the_trainers_level``.
        self._own_root_level = 0

    def install(self, is_configured: bool) -> None:
        """Begin. ``is_configured`` says that the script's top level has called ``basicConfig``, and is not run here."""
        logging = self._logging
        twins = self._twins
        if is_configured:
            self._add_stand_ins()
        spare_trainers_logs(logging, self._known.open_logs)
        logging.basicConfig = self._basic_config
        logging.Logger.callHandlers = lambda logger, record: self._call_handlers(logger, record)
        _precede(logging.RootLogger, "setLevel", lambda root, level: self._forget_own_root_level())
        _precede(logging.Logger, "addHandler", lambda logger, hdlr: twins.note_added(logger, hdlr))
        _precede(logging.Logger, "removeHandler", lambda logger, hdlr: twins.note_removed(logger, hdlr))
        _precede(logging.Handler, "__setattr__", lambda handler, name, value: twins.note_change(handler, name))
        for method in ("addFilter", "removeFilter"):
            _precede(logging.Handler, method, lambda handler, filter: twins.note_change(handler, "filters"))
        when_imported("logging.handlers", self._guard_rollovers)

    def _add_stand_ins(self) -> None:
        """Give the root logger handlers like the trainer's, which an environment may look for or change."""
        root = self._logging.root
        for theirs in self._trainers.get("root", {}).values():
            if theirs.stand_in is not None:
                handler = theirs.stand_in.make(theirs.settings)
                self._twins.note_added(root, handler, Origin.STAND_IN)
                root.addHandler(handler)
        if not root.handlers:  # With a handler at the root, a later ``basicConfig`` does nothing, as in the trainer.
            root.addHandler(self._logging.NullHandler())

    def _guard_rollovers(self, handlers: Any) -> None:
        """A top level may start a new log file for each run. The trainer has done so, and writes to that file now."""

        def guarded(roll_over: Callable[[Any], None]) -> Callable[[Any], None]:
            def unless_done_by_the_trainer(handler: Any) -> None:
                if not (is_in_a_top_level() and self._twins.has_twin(handler)):
                    self._twins.note_change(handler, "stream")
                    roll_over(handler)

            return unless_done_by_the_trainer

        for rotating in (handlers.RotatingFileHandler, handlers.TimedRotatingFileHandler):
            rotating.doRollover = guarded(rotating.doRollover)

    def _basic_config(self, **settings: Any) -> None:
        """``logging.warning`` calls this with no settings, to add a handler where it finds none."""
        importing = module_being_imported()
        is_only_here = not is_rerunning() and importing not in self._known.modules
        if is_only_here and importing is None and settings.get("force"):
            self._twins.removed.update(("root", key) for key in self._trainers.get("root", ()))
        root = self._logging.root
        earlier_level = root.level
        is_beside_the_trainers = is_only_here and "root" in self._trainers and not root.handlers
        if settings or "root" not in self._trainers:
            self._real_basic_config(**settings)
        if is_beside_the_trainers and "level" in settings:
            self._trainers_root_level = earlier_level
            if root.level > earlier_level and not settings.get("force"):
                self._keep_the_trainers_level(earlier_level)

    def _keep_the_trainers_level(self, trainers_level: int) -> None:
        """Let the root's new and higher level hold only for the handlers in this process.

        After a fork, the ``basicConfig`` that has set it would do nothing, and the trainer's log would lose no record.
        """
        root = self._logging.root
        own_level = root.level
        root.setLevel(trainers_level)
        self._own_root_level = own_level  # This comes last, since ``setLevel`` forgets it.

    def _forget_own_root_level(self) -> None:
        """Let a level that is set on purpose hold for all handlers again."""
        self._own_root_level = 0

    def _call_handlers(self, logger: Any, record: Any) -> None:
        if os.getpid() != self._pid:  # This is a fork of the environment's.
            self._real_call_handlers(logger, record)
            return
        reached = list(reached_by(logger))
        if is_rerunning() and not self._is_an_imports_record(reached):  # The trainer has logged this itself.
            return
        filters = tuple(map(name_of_filter, logger.filters))
        has_passed_filters = all(each in filters for owner, each in self._known.filters if owner == logger.name)
        has_roots_level = not any(each.level for each in reached if each.parent is not None)
        # In a rerun, this process's handlers may still write to scratch files.
        is_for_the_trainer_alone = is_rerunning() or (has_roots_level and record.levelno < self._own_root_level)
        if is_for_the_trainer_alone:
            handled, prepared = _Done([], {})
        else:
            handled, prepared = self._handle_here(reached, record, has_passed_filters)
        top = reached[-1]
        trainer_handles = any(name in self._trainers for name in _names_up_to(top, logger))
        if not (handled or trainer_handles):  # It is shown here, so that a crash report has it too.
            give_to_last_resort(self._logging, record)
        if any(name == "root" and kind in _FORWARDING_HANDLERS for name, (kind, _) in handled):
            return
        if has_roots_level and record.levelno < (self._trainers_root_level or 0):
            return
        if trainer_handles or top.parent is None:  # The trainer may have added a handler to the root since.
            logged = Logged(
                fields=plain_fields(self._logging, record),
                top_depth=depth_of(top),
                handled=(*handled, *self._twins.removed),
                was_shown=bool(handled) or not trainer_handles,
                exception=exception_of(record),
                filters=filters,
                prepared=prepared,
                only_to=self._twins.limits_in_the_trainer(reached),
            )
            self._post(logged)

    def _is_an_imports_record(self, reached: list[Any]) -> bool:
        """Return whether a module that is run whole logs this, and the script has set up a handler for it by now."""
        handlers = [handler for logger in reached for handler in logger.handlers]
        is_heard = any(type(handler) is not self._logging.NullHandler for handler in handlers)
        return is_heard and module_being_imported() is not None

    def _handle_here(self, loggers: list[Any], record: Any, has_passed_filters: bool) -> _Done:
        """Give a record to the handlers that run in this process, or that prepare it for their twins."""
        done = _Done([], {})
        twins = self._twins
        twins_may_run = has_passed_filters
        for logger, handler in [(owner, each) for owner in loggers for each in owner.handlers]:
            place = twins.place_of(logger, handler)
            if twins.runs_here(logger, handler, twins_may_run):
                done.handled.append(place)
                if record.levelno >= handler.level:
                    handler.handle(record)
                    flush_appended_files(handler)
            elif twins_may_run and twins.formats_here(logger, handler):
                with suppress(Exception):  # The trainer's twin then tries, and has what the main block has made.
                    self._filter_and_format(handler, record, place, done)
            else:
                # The trainer's twin comes first in the script's order. It must not see what later handlers do to the
                # record, and they must see what it does.
                record = copy.copy(record)
                is_filtered = not handler.filters
                if twins_may_run and twins.filters_here(logger, handler, record.levelno):
                    with suppress(Exception):
                        self._filter(handler, record, place, done)
                        is_filtered = True
                twins_may_run = twins_may_run and is_filtered and not has_own_formatter(handler)
        return done

    def _filter(self, handler: Any, record: Any, place: Place, done: _Done) -> None:
        """Note in ``done`` what this handler's filters make of the record, or else that they have dropped it."""
        before = dict(vars(record))
        passed = self._passed_by(handler, record)
        if passed is None:
            done.handled.append(place)
        else:
            done.prepared[place] = Prepared(settings_of(handler).filters, changed_fields(self._logging, passed, before))

    def _filter_and_format(self, handler: Any, record: Any, place: Place, done: _Done) -> None:
        """Note in ``done`` what this handler would write, or else that it has dealt with the record."""
        passed = self._passed_by(handler, record) if record.levelno >= handler.level else None
        if passed is None:
            done.handled.append(place)
        else:
            done.prepared[place] = Prepared(text=text_of(handler.format(passed)))

    def _passed_by(self, handler: Any, record: Any) -> Any:
        """Return the record that a handler's filters let through, or None. From Python 3.12 on, it may be a new one."""
        result = handler.filter(record)
        if isinstance(result, self._logging.LogRecord):
            return result
        return record if result else None


def _names_up_to(top: Any, logger: Any) -> list[str]:
    """Return the names from a logger up to ``top``. The trainer may have loggers in between that this process lacks."""
    parts = logger.name.split(".")
    return [".".join(parts[:depth]) or "root" for depth in range(depth_of(top), depth_of(logger) + 1)]


def _precede(cls: type, name: str, first: Callable[..., None]) -> None:
    """Have a class's method call ``first`` with its arguments, before it does its own work."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(cls, name, both)
