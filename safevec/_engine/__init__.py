"""Hands out calls, gathers results and recovers from crashes."""
