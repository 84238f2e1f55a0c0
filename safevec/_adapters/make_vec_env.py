"""SB3's ``make_vec_env``, with workers that do not import torch."""

from collections.abc import Callable
from typing import Any

import gymnasium
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from safevec._adapters.sb3 import SafeSubprocVecEnv
from safevec._options import whole_number
from safevec._public import public
from safevec._worker.monitored import MonitoredFactory


@public
def make_vec_env(
    env_id: str | Callable[..., gymnasium.Env],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_class: Callable[..., gymnasium.Env] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Callable[..., VecEnv] | None = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """Return environments that are wrapped in ``Monitor``, as SB3's function of this name does.

    ``vec_env_cls`` defaults to ``SafeSubprocVecEnv``, whose options go in ``vec_env_kwargs``. SB3's default is
    ``DummyVecEnv``, so unless you name a class, you get a warning if data changes that it would share.
    """
    ranks = range(start_index, start_index + whole_number(1).check("n_envs", n_envs))
    factories = [
        MonitoredFactory(
            env_id,
            env_kwargs or {},
            rank,
            seed,
            Monitor,
            monitor_dir,
            monitor_kwargs or {},
            wrapper_class,
            wrapper_kwargs or {},
            replaces_dummy_vec_env=vec_env_cls is None,
        )
        for rank in ranks
    ]
    venv = (vec_env_cls or SafeSubprocVecEnv)(factories, **(vec_env_kwargs or {}))
    if seed is not None or (vec_env_kwargs or {}).get("seed") is None:
        venv.seed(seed)
    return venv
