import socket

import pytest

from safevec._transport.connection import Connection


@pytest.mark.linux
def test_not_connected_means_that_the_other_side_is_gone():
    """macOS gives this error when a worker dies in mid-call. On Linux, a socket that was never connected gives it."""
    with socket.socket(socket.AF_UNIX) as end:
        with pytest.raises(OSError, match="not connected"):
            end.send(b"x")
        assert Connection(end, blocking=False).send(b"x")
