"""Arrays in a shared file, and letting go of them."""

import math
import mmap
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from safevec._errors import MisuseError
from safevec._system.memory.shared_file import SharedFile

_CACHE_LINE = 64


def map_arrays(
    file: SharedFile, wanted: Mapping[Any, tuple[tuple[int, ...], DTypeLike]]
) -> tuple[dict[Any, np.ndarray], int]:
    """Return an array for each shape and dtype, and the offset of the first page after them.

    Every process that asks for the same gets the same memory. Only the pages that are touched take any.
    """
    spans = {}
    end = 0
    for name, (shape, dtype) in wanted.items():
        spans[name] = slice(end, end + math.prod(shape) * np.dtype(dtype).itemsize)
        end = round_up(spans[name].stop, _CACHE_LINE)
    # frombuffer keeps the map alive for as long as any view of it is.
    memory = np.frombuffer(file.map(end), np.uint8)
    arrays = {name: memory[spans[name]].view(dtype).reshape(shape) for name, (shape, dtype) in wanted.items()}
    return arrays, round_up(end, mmap.ALLOCATIONGRANULARITY)


def round_up(size: int, multiple: int) -> int:
    """Return the least multiple that is not below ``size``."""
    return size + -size % multiple


class _Released:
    """What an object becomes when it is released."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise MisuseError("cannot go on: it is closed. Create new environments.")


def release(*holders: object) -> None:
    """Drop all that these objects refer to. The memory is unmapped with its last view, which may be a user's.

    A signal handler may close the environments in the middle of a call. That call then gets an error from whichever of
    these it touches next.
    """
    for holder in holders:
        vars(holder).clear()
        holder.__class__ = _Released


# A back end shares these files with each worker, in this order. The last has the factories' large arrays.
FILE_NAMES = ("requests", "table", "arrays")
REQUESTS_FILE, TABLE_FILE, ARRAYS_FILE = range(len(FILE_NAMES))
