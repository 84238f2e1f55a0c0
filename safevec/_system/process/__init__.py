"""Starting and ending a worker's process and all that it starts. ``worker_process.py`` is the way in."""
