"""Spaces in shared memory, wake-ups and messages."""
