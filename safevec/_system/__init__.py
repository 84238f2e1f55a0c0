"""Processes, ports and memory: all that differs by operating system."""
