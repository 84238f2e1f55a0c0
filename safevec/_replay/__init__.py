"""Records each episode, and plays it again: to undo a crash, to load a checkpoint, or to reproduce a fault.

An episode is its starting state and what was done to it since. Each half is written where that is cheapest.

    in a worker                                        in the trainer
    recorder.py  leaves each episode's start           journal.py      keeps every request since then
    replay.py    plays a recording on a new            recovery.py     says whether an episode goes on, and why not
                 environment, and checks it            resumer.py      asks that at each crash, and amends the report
    state/       finds and puts back what              checkpoints.py  is ``state_dict`` and ``load_state_dict``
                 outlives a reset                      archive.py      writes files for ``safevec reproduce``

``recording.py`` has the data that both halves share. ``recovery.py`` lists every reason why an episode is not resumed.
"""
