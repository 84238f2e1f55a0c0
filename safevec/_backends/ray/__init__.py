"""The Ray back end. ``backend.py`` runs in the trainer, ``node.py`` on each node, and ``mirror.py`` on both."""
