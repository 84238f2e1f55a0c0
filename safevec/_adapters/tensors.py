"""Results as torch tensors on a device."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from safevec._errors import BadValueError

_PORTABLE = 1  # This is cudaHostRegisterPortable, which pins memory for every device.


def tensors_on(device: Any) -> "Tensors":
    """Return the converter for a device, or raise an error if torch cannot use that device."""
    try:
        target = torch.empty(0, device=torch.device(device)).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise BadValueError(f"device={device!r} cannot be used ({error}). Try 'cpu'.") from error
    return Tensors() if target.type == "cpu" else DeviceTensors(target)


class Tensors:
    """Gives results as tensors on the CPU, each of which takes over the array that the user would have got."""

    copies = False

    def pin(self, columns: Sequence[np.ndarray]) -> None:
        """Do nothing, since nothing is copied."""

    def unpin(self) -> None:
        """Do nothing, since nothing was pinned."""

    def observations(self, value: Any) -> Any:
        """Convert every array of numbers in a value."""
        return _each_array(torch.from_numpy, value)

    def step(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Any:
        """Convert all of a step's result but the infos."""
        return *self.observations((observations, rewards, terminated, truncated)), infos


class DeviceTensors(Tensors):
    """Copies results to an accelerator, straight from the table. A copy has ended before its call returns."""

    copies = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._pinned: Sequence[np.ndarray] = ()  # Holding these keeps the memory mapped.

    def pin(self, columns: Sequence[np.ndarray]) -> None:
        """Let CUDA copy from these arrays directly, if it can."""
        if self._is_cuda and columns:
            start = columns[0].ctypes.data
            size = columns[-1].ctypes.data + columns[-1].nbytes - start
            if self._call_cuda("cudaHostRegister", start, size, _PORTABLE):
                self._pinned = columns

    def _call_cuda(self, name: str, *arguments: int) -> bool:
        """Call CUDA's runtime on our device, and return whether that worked.

        It runs in a thread of its own, since CUDA keeps a failure as the thread's last error, which torch would raise
        at its next kernel.
        """
        codes = []

        def call() -> None:
            torch.cuda.set_device(self._device)
            codes.append(int(getattr(torch.cuda.cudart(), name)(*arguments)))

        thread = threading.Thread(target=call)
        with suppress(
            RuntimeError
        ):  # Python 3.12 starts no thread at its exit, and the memory then goes with the process.
            thread.start()
            thread.join()
        return codes == [0]

    def unpin(self) -> None:
        """Undo ``pin``."""
        columns = self._pinned
        self._pinned = ()
        if columns:
            self._call_cuda("cudaHostUnregister", columns[0].ctypes.data)

    def observations(self, value: Any) -> Any:
        """Copy every array of numbers in a value."""
        try:
            return _each_array(self._begin_copy, value)
        finally:
            if self._is_cuda:
                torch.cuda.current_stream(self._device).synchronize()

    def step(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Any:
        """Copy a step's result. Rewards and flags go as one array, since each copy has a fixed cost."""
        together = np.concatenate([rewards, terminated, truncated], axis=None)
        observations, sent = self.observations((observations, together))
        # The flags get memory of their own: torch cannot save views of one storage that differ in type.
        flags = sent[rewards.size :].bool().view(2, *terminated.shape)
        return observations, sent[: rewards.size].view(rewards.shape), flags[0], flags[1], infos

    def _begin_copy(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "mps" and tensor.dtype == torch.float64:  # That device has no such type.
            tensor = tensor.float()
        return tensor.to(self._device, non_blocking=self._is_cuda, copy=True)


def _each_array(convert: Callable[[np.ndarray], torch.Tensor], value: Any) -> Any:
    """Convert each array of numbers, also inside dicts and tuples. Text and other leaves stay as they are."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return convert(value)
    if type(value) is dict:
        return {key: _each_array(convert, part) for key, part in value.items()}
    return tuple([_each_array(convert, part) for part in value]) if type(value) is tuple else value
