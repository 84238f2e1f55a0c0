"""The trainer's side of a vector: steps, resets and method calls. Adapters get all of it from ``engine.py``."""
