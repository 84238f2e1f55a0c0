"""A *driver* turns one kind of environment into rows of the table. Only drivers step and reset environments.

To add a kind of environment:

1. Write a module here with ``describe(env, index)``, which gives the trainer a ``Description``, and
   ``make_driver(setup)``, which returns a ``Driver`` (see ``base.py``). ``single.py`` is the simplest example.
2. Add a branch for it to ``driver_module`` in ``kinds.py``. If it runs several episodes at once, tell
   ``episodes_at_once`` there too.
3. If its library's wrappers keep the inner environment under a new name, add that to ``_worker/layers.py``.

The trainer lays out rows, seeds and frames from the description alone, in ``_vector/rows.py``.
"""
