"""All that differs by operating system. A file that is for one system is named for it."""
