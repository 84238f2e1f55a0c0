"""Hands out a pool's tasks."""
