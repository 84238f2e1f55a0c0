"""An environment for the tests of shared data. It lies apart from them, so that its workers need no SB3."""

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
