"""Results as torch tensors on a device."""

from typing import Any

import numpy as np
import torch

from safevec._errors import BadValueError


class ToDevice:
    def __init__(self, device: Any) -> None:
        try:
            self._device = torch.device(device)
            torch.empty(0, device=self._device)
        except (RuntimeError, AssertionError, TypeError) as error:
            raise BadValueError(f"device={device!r} cannot be used ({error}). Try 'cpu'.") from error

    def __call__(self, value: Any) -> Any:
        """Arrays inside dicts and tuples become tensors. Text and other leaves stay as they are."""
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            tensor = torch.from_numpy(value)
            if self._device.type == "cuda":
                # torch's pinned allocator reuses a block only when the copy out of it has finished.
                return tensor.pin_memory().to(self._device, non_blocking=True)
            if self._device.type == "mps" and tensor.dtype == torch.float64:  # it has no such type
                tensor = tensor.float()
            return tensor.to(self._device)
        if type(value) is dict:
            return {key: self(part) for key, part in value.items()}
        return tuple(map(self, value)) if type(value) is tuple else value
