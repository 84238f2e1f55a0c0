"""Finds what outlives an environment's resets, such as counters and generators, and puts it back in a successor.

The idea is to observe, and not to guess. An environment's *baseline* is a snapshot of all that it holds just after its
first reset. Whatever differs from the baseline at a later episode's start is saved. A successor repeats that first
reset, and so gets a simulator, a port and a session of its own, and only then takes the saved values. What was set once
and then stayed, as those are, is therefore never carried.

    plain_data.py  checksums and pickles numbers, arrays and containers of them
    generators.py  saves and restores random generators
    snapshot.py    walks an environment, and lists every value with the path to it
    users_code.py  finds the functions and classes from which a snapshot must start too
    tracker.py     compares snapshots with the baseline, and names what cannot be carried
    links.py       keeps a value a part of the container or the array that it lies in
    restoring.py   puts the saved values into a successor
    outside.py     recognises values that name something outside the process
    watch.py       saves a short list of values at each reset, where a snapshot would cost too much
"""
