"""Calls any kind of policy with an observation, and gives an action that the environment can take."""

import inspect
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from safevec._transport.casting import untensor
from safevec._transport.layout import Layout, leaf_space


class ModelPolicy:
    """Makes an SB3 model a callable that samples its actions. It has the model's attributes too."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.env: gymnasium.Env | None = None
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self._state = None

    def reset(self) -> None:
        """Forget the last episode's recurrent state and exploration noise."""
        self._state = None
        self.model.action_space.seed(int(np.random.randint(2**31)))  # DQN explores through this space.
        if getattr(self.model, "use_sde", False):
            policy = getattr(self.model, "policy", self.model)
            policy.reset_noise()

    def __call__(self, observation: Any) -> Any:
        normalizer = getattr(self.model, "_vec_normalize_env", None)
        if normalizer is not None:
            observation = normalizer.normalize_obs(observation)
        masks = {}
        if self._takes_masks and self.env is not None and self.env.has_wrapper_attr("action_masks"):
            masks["action_masks"] = self.env.get_wrapper_attr("action_masks")()
        action, self._state = self.model.predict(observation, self._state, deterministic=False, **masks)
        return action

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model, name)


class Actor:
    """Gives a policy the observations that it takes: tensors for a module, and otherwise arrays if that works."""

    def __init__(self, policy: Any, env: gymnasium.Env, observations: Layout) -> None:
        self._policy = policy
        self._env = env
        self._layout = observations
        self._torch: Any = sys.modules.get("torch")
        self._is_module = self._torch is not None and isinstance(policy, self._torch.nn.Module)
        self._dtypes = self._tensor_dtypes() if self._torch is not None else []
        self._has_reset = _takes_no_arguments(getattr(policy, "reset", None))
        plain = str(self._dtypes[0]) if self._dtypes and not observations.nested else ""
        self._numpy_dtype = {"torch.float32": np.float32, "torch.float64": np.float64}.get(plain)
        self._takes_tensors: bool | None = None

    def begin_episode(self, seed: int) -> None:
        """Prepare the policy for an episode with this seed."""
        if self._policy is None:
            self._env.action_space.seed(seed)
        elif self._has_reset:
            self._policy.reset()
        # Each episode finds out anew, so that none depends on an earlier one.
        self._takes_tensors = True if self._is_module else None

    def act(self, leaves: list[Any]) -> Any:
        """Return the policy's action, given the leaves of an observation."""
        if self._takes_tensors:
            action = self._policy(self._tensors(leaves))
        elif self._policy is None:
            return self._env.action_space.sample()
        elif self._takes_tensors is None:
            action = self._act_first(leaves)
        else:
            action = self._policy(self._arrays(leaves))
        return _plain(action)

    def _act_first(self, leaves: list[Any]) -> Any:
        """Try arrays, and fall back on tensors if the policy's error says that it wants those."""
        self._takes_tensors = False
        try:
            return self._policy(self._arrays(leaves))
        except (TypeError, AttributeError) as error:
            if self._torch is None or not any(word in str(error) for word in ("Tensor", "numpy.")):
                raise
            self._takes_tensors = True
            # This is in the handler, so that a second failure shows the first.
            return self._policy(self._tensors(leaves))

    def _arrays(self, leaves: list[Any]) -> Any:
        return self._layout.join([part.copy()[()] if isinstance(part, np.ndarray) else part for part in leaves])

    def _tensors(self, leaves: list[Any]) -> Any:
        from_numpy = self._torch.from_numpy
        if self._numpy_dtype is not None:  # numpy converts far more quickly than torch.
            return from_numpy(leaves[0].astype(self._numpy_dtype))
        parts = [
            part if dtype is None else from_numpy(part.copy()).to(dtype)
            for part, dtype in zip(leaves, self._dtypes, strict=True)
        ]
        return self._layout.join(parts)

    def _tensor_dtypes(self) -> list[Any]:
        """Return each leaf's dtype: the policy's own float type, unless whole numbers can only be indices."""
        nn = self._torch.nn
        held = [self._policy, *getattr(self._policy, "__dict__", {}).values()]
        modules = [module for module in held if isinstance(module, nn.Module)]
        floats = (each.dtype for module in modules for each in module.parameters() if each.is_floating_point())
        own = next(floats, self._torch.get_default_dtype())
        embeds = any(isinstance(part, nn.Embedding) for module in modules for part in module.modules())
        index_spaces = (spaces.Discrete, spaces.MultiDiscrete) if embeds else (spaces.Discrete,)
        dtypes = []
        for leaf in self._layout.leaves:
            is_index = isinstance(leaf_space(self._env.observation_space, leaf), index_spaces)
            dtype = self._torch.int64 if is_index else own
            dtypes.append(None if leaf.shape is None else dtype)
        return dtypes


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # It is a native method with no signature.
        pass
    return True


def _plain(action: Any) -> Any:
    if type(action) is dict:
        return {key: _plain(part) for key, part in action.items()}
    if type(action) is tuple:
        return tuple(map(_plain, action))
    action = untensor(action)
    if isinstance(action, np.ndarray):
        return action.copy() if action.ndim else action[()]
    return action


def rebuild_tensor(raw: np.ndarray | None, dtype: Any, shape: tuple[int, ...], parameter: bool, grad: bool) -> Any:
    """Make a tensor from what ``policy_pickler.py`` has sent of it."""
    import torch

    # This is copied into torch's own memory, since BLAS may round differently at another alignment.
    tensor = torch.empty(shape, dtype=dtype)
    if raw is not None:
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = raw
    return torch.nn.Parameter(tensor, grad) if parameter else tensor.requires_grad_(grad)
