"""This is the inside of ``EpisodePool``.

The trainer's half is ``dispatcher.py`` and ``policy_pickler.py``, and the worker's half is ``runner.py``.
"""
