"""Brings each of a worker's log records to each of the user's handlers, once.

An import or the script's rerun may add a handler in both processes, and those two are *twins*.

    a handler that only the worker has    runs in the worker
    one that only the trainer has         runs in the trainer
    one that both have                    runs in one of them, and ``twins.py`` says in which
    one that the trainer has removed      does not run, though an import adds it in the worker

``forwarding.py`` is the worker's half: it runs the handlers there, and sends the record on as the plain data of
``records.py``. ``delivery.py`` is the trainer's half. ``handlers.py`` describes the trainer's handlers to the workers,
by the kinds that ``handler_kinds.py`` tells apart. ``levels.py`` gives the workers' loggers the trainer's levels.
``appending.py`` keeps two writers of one log from overwriting each other, and ``opened_once.py`` keeps a worker from
emptying the trainer's log.
"""
