"""A module of the user's whose state an environment reaches only through a function and an object that it holds."""

VISITS = []


def bonus():
    VISITS.append(None)
    return len(VISITS)


class Task:
    made = 0

    def __init__(self):
        Task.made += 1
        self.number = Task.made
