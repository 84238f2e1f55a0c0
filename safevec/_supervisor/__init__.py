"""The trainer's care for each worker: its start, time-outs, restarts and close.

To follow a crash, read ``supervisor.py`` (it is noticed), ``states.py`` (what follows from it) and ``manager.py`` (the
report and the restart). ``_replay/resumer.py`` decides whether the episode goes on.
"""
