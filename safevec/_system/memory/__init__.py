"""Memory that processes share, the order in which they see it change, and waking a process that waits on it."""
