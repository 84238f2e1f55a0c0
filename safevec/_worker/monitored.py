"""The factory behind ``make_vec_env``. It lives apart from that function so that workers need no SB3."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import gymnasium

from safevec._worker.drivers.kinds import as_gymnasium
from safevec.stored import _stored


@_stored
@dataclass(frozen=True)
class MonitoredFactory:
    """Builds one environment as SB3's ``make_vec_env`` does. Recordings hold it, so its fields must stay."""

    env_id: str | Callable[..., gymnasium.Env]
    env_kwargs: dict[str, Any]
    rank: int
    seed: int | None
    monitor: Callable[..., gymnasium.Env]
    monitor_dir: str | None
    monitor_kwargs: dict[str, Any]
    wrapper: Callable[..., gymnasium.Env] | None
    wrapper_kwargs: dict[str, Any]
    replaces_dummy_vec_env: bool = False  # If so, the user may count on sharing data with the environment.

    def __call__(self) -> gymnasium.Env:
        env = self._bare()
        if self.seed is not None:
            env.action_space.seed(self.seed + self.rank)
        path = None if self.monitor_dir is None else os.path.join(self.monitor_dir, str(self.rank))
        env = self.monitor(env, filename=path, **self.monitor_kwargs)
        return env if self.wrapper is None else self.wrapper(env, **self.wrapper_kwargs)

    def _bare(self) -> gymnasium.Env:
        if not isinstance(self.env_id, str):
            return as_gymnasium(self.env_id(**self.env_kwargs), "env_id")
        try:
            return gymnasium.make(self.env_id, **{"render_mode": "rgb_array", **self.env_kwargs})
        except TypeError:  # The environment takes no render_mode.
            return gymnasium.make(self.env_id, **self.env_kwargs)


def replaces_dummy_vec_env(factory: Any) -> TypeGuard[MonitoredFactory]:
    """Return whether this factory is from a call of ``make_vec_env`` that names no class."""
    return isinstance(factory, MonitoredFactory) and factory.replaces_dummy_vec_env
