"""A *driver* turns one kind of environment into rows of the table. No other code knows an environment's kind.

To add a kind of environment:

1. Write a module here with ``describe(env, index)``, which gives the trainer a ``Description``, and
   ``make_driver(setup)``, which returns a ``Driver`` (see ``base.py``). ``single.py`` is the simplest example.
2. Add a test for the kind to ``driver_module`` in ``kinds.py``.

The trainer lays out rows, seeds and frames from the description alone, in ``_vector/rows.py``.
"""
