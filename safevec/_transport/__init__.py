"""How data crosses between the trainer and its workers: the counters, the table, and messages.

Start with ``requests.py``, which says what is in flight, and ``table.py``, which holds actions and results.
"""
