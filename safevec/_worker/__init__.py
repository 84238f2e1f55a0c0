"""What runs in a worker: building environments, stepping them and calling their methods.

``safevec/_worker_main.py`` joins these parts. An environment's *index* is the one that users know, and its *local
index* counts within its worker.
"""
