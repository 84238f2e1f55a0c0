"""Environments for the tests of shared data. They lie apart from the tests, so that their workers need no SB3."""

from tests.envs import Echo


class Holder(Echo):
    """Keeps ``data``, and may change it at each reset."""

    def __init__(self, data, change=None):
        super().__init__()
        self.data = data
        self.change = change

    def reset(self, **arguments):
        if self.change is not None:
            self.change(self.data)
        return super().reset(**arguments)


class Gravity(Echo):
    """Keeps its ``gravity`` in the settings that it was given."""

    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    @property
    def gravity(self):
        return self.settings["gravity"]

    @gravity.setter
    def gravity(self, value):
        self.settings["gravity"] = value
