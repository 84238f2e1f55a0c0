"""Pickles a policy for the CPU, by value, without what only training needs."""

import sys
from typing import Any

from safevec._errors import BadTypeError
from safevec._pool.actors import ModelPolicy, rebuild_tensor
from safevec._pool.devices import may_name_a_device
from safevec._pool.tasks import Job
from safevec._system.interrupts import signals_held
from safevec._system.memory.shared_file import Bytes
from safevec._transport.code_pickler import CodePickler
from safevec._transport.codec import advice_for, encode_chunks

_TRAINING_ONLY = (
    ("stable_baselines3.common.buffers", "BaseBuffer"),
    ("stable_baselines3.common.logger", "Logger"),
    ("stable_baselines3.common.vec_env", "VecEnv"),
    ("torch.optim", "Optimizer"),
)


def _loaded(module: str, name: str) -> Any:
    """Return a class if its module is imported. If it is not, nothing can be an instance, so return no class."""
    return getattr(sys.modules.get(module), name, ())


def _sb3_models() -> tuple[Any, ...]:
    return (
        _loaded("stable_baselines3.common.base_class", "BaseAlgorithm"),
        _loaded("stable_baselines3.common.policies", "BasePolicy"),
    )


class _PolicyPickler(CodePickler):
    """Moves tensors to the CPU, and leaves out an SB3 model's buffer, logger, environments and optimiser."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._torch: Any = sys.modules.get("torch")
        self._models = _sb3_models()
        self._left_out: tuple[Any, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        """Return how to pickle a tensor, a device, or a part that only training needs."""
        torch = self._torch
        if torch is None or isinstance(value, type):
            return super().reducer_override(value)
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            return self._reduce_tensor(value)
        if isinstance(value, torch.Tensor) and not (value.is_leaf and value.device.type in ("cpu", "meta")):
            return value.detach().cpu().__reduce_ex__(5)
        if type(value) is torch.device:
            return torch.device, ("cpu",)
        if isinstance(value, self._models):
            self._left_out = tuple(_loaded(*name) for name in _TRAINING_ONLY)
        elif isinstance(value, self._left_out) and not hasattr(type(value), "normalize_obs"):
            return type(None), ()  # VecNormalize stays, and drops its own environments.
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any) -> Any:
        """Pickle a tensor as raw bytes, which the codec copies once. torch's own way copies them three times."""
        if tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            return NotImplemented
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        # One element counts as contiguous whatever its stride.
        raw = flat.as_strided(flat.shape, (1,)).view(self._torch.uint8).numpy() if flat.numel() else None
        is_parameter = type(tensor) is self._torch.nn.Parameter
        arguments = (
            raw,
            tensor.dtype,
            tuple(tensor.shape),
            is_parameter,
            tensor.requires_grad and tensor.is_leaf,
        )
        return rebuild_tensor, arguments, vars(tensor) or None


def encode_job(job: Job) -> list[Bytes]:
    """Encode the job, and after it whether the worker must look for the names of devices."""
    if isinstance(job.policy, _sb3_models()) or (not callable(job.policy) and job.function is None and job.policy):
        job = job._replace(policy=ModelPolicy(job.policy))
    chunks = _encode(job, "the policy" if job.function is None else "the policy, or fn,", refresh=True)
    return [*chunks, *_encode(may_name_a_device(bytes(chunks[0])), "")]


def encode_task(number: int, task: Any) -> bytes:
    """Encode one task's argument."""
    return b"".join(_encode(task, f"task {number}"))


def _encode(value: Any, name: str, **settings: Any) -> list[Bytes]:
    with signals_held():  # Otherwise a signal handler's exception would be taken for the pickler's.
        try:
            return encode_chunks(value, _PolicyPickler, **settings)
        except Exception as error:
            raise BadTypeError(
                f"{name} cannot be pickled ({error}), so it cannot reach a worker. "
                f"{advice_for(error) or 'Keep files, locks, writers and the pool itself out of it.'}"
            ) from error
