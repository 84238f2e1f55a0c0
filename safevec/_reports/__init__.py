"""Tells a crash from a bug, and reports it. ``faults.py`` decides, and ``reporter.py`` tells the user."""
