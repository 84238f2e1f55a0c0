"""Tells a crash from a bug, and reports it."""
