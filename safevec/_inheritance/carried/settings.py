"""Settings that are carried unasked. Each is captured in the trainer, as a function that applies it in a worker."""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from safevec._transport.codec import decode, encode
from safevec.stored import _stored

Setting = Callable[[], object]


def standard_settings() -> Iterator[Setting]:
    """Yield numpy's error handling, multiprocessing's start method, and whether warnings are logged."""
    with suppress(Exception):  # If its function cannot be pickled, numpy's "call" mode could only fail.
        yield partial(_set_numpy_errors, np.geterr(), encode(np.geterrcall()))
    if (method := multiprocessing.get_start_method(allow_none=True)) is not None:
        yield partial(_set_start_method, method)
    if getattr(warnings.showwarning, "__module__", None) == "logging":
        yield partial(sys.modules["logging"].captureWarnings, True)


@_stored
def _set_numpy_errors(modes: Any, function: bytes) -> None:
    np.seterr(**modes)
    np.seterrcall(decode(function)[0])


@_stored
def _set_start_method(method: str) -> None:
    multiprocessing.set_start_method(method, force=True)
