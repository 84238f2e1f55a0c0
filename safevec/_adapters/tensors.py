"""Results as torch tensors on a device."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from safevec._errors import BadValueError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


def tensors_on(device: Any) -> "Tensors":
    try:
        target = torch.empty(0, device=torch.device(device)).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise BadValueError(f"device={device!r} cannot be used ({error}). Try 'cpu'.") from error
    return Tensors() if target.type == "cpu" else DeviceTensors(target)


class Tensors:
    """On the CPU, a tensor takes over the array that the user would have got."""

    copies = False  # whether observations may be given as views of the table

    def pin(self, columns: Sequence[np.ndarray]) -> None:
        """These lie one after another in one mapping."""

    def unpin(self) -> None:
        pass

    def observations(self, value: Any) -> Any:
        return _each_array(torch.from_numpy, value)

    def step(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Any:
        return *self.observations((observations, rewards, terminated, truncated)), infos


class DeviceTensors(Tensors):
    """One copy, straight from the table. It has ended before the user can ask a worker to write there again."""

    copies = True

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self._pinned: Sequence[np.ndarray] = ()  # they keep the memory mapped

    def pin(self, columns: Sequence[np.ndarray]) -> None:
        if self._is_cuda and columns:
            start, end = columns[0].ctypes.data, columns[-1].ctypes.data + columns[-1].nbytes
            # CUDA keeps a failure as its thread's last error, and torch would raise that at its next kernel.
            with ThreadPoolExecutor(1) as thread:
                self._pinned = columns if thread.submit(self._register, start, end - start).result() else ()

    def _register(self, address: int, size: int) -> bool:
        torch.cuda.set_device(self._device)
        return int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0

    def unpin(self) -> None:
        columns, self._pinned = self._pinned, ()
        if columns:
            torch.cuda.cudart().cudaHostUnregister(columns[0].ctypes.data)

    def observations(self, value: Any) -> Any:
        try:
            return _each_array(self._begin_copy, value)
        finally:
            if self._is_cuda:
                torch.cuda.current_stream(self._device).synchronize()

    def step(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> Any:
        together = np.concatenate([rewards, terminated, truncated], axis=None)
        observations, sent = self.observations((observations, together))
        # The flags get memory of their own: torch cannot save views of one storage that differ in type.
        flags = sent[rewards.size :].bool().view(2, *terminated.shape)
        return observations, sent[: rewards.size].view(rewards.shape), flags[0], flags[1], infos

    def _begin_copy(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "mps" and tensor.dtype == torch.float64:  # it has no such type
            tensor = tensor.float()
        return tensor.to(self._device, non_blocking=self._is_cuda, copy=True)


def _each_array(convert: Callable[[np.ndarray], torch.Tensor], value: Any) -> Any:
    """Inside dicts and tuples too. Text and other leaves stay as they are."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return convert(value)
    if type(value) is dict:
        return {key: _each_array(convert, part) for key, part in value.items()}
    return tuple([_each_array(convert, part) for part in value]) if type(value) is tuple else value
