"""A module of the user's whose state an environment reaches only through a function that it imports by name."""

cursor = 0


def next_level():
    global cursor
    cursor += 1
    return cursor
