"""What happens between two steps: ready-made actions, or a small policy on whatever device there is."""

import functools
import itertools

import numpy as np


@functools.cache
def device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def ready_made(space, count):
    space.seed(0)
    actions = itertools.cycle([np.array([space.sample() for _ in range(count)]) for _ in range(61)])
    return lambda observations: next(actions)


def delivering(space, count):
    """Ready-made actions, once the observations are on the device."""
    import torch

    act = ready_made(space, count)
    target = device()
    return lambda observations: act(torch.as_tensor(observations, device=target))


def policy(space, count):
    """Two layers of 64, on at most 512 numbers of each observation."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    discrete = hasattr(space, "n")
    target = device()
    outputs = int(space.n) if discrete else space.shape[0]
    net = nn.Sequential(nn.LazyLinear(64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)).to(target)

    def act(observations):
        scores = net(torch.as_tensor(observations, device=target).flatten(1)[:, :512].float())
        return ((scores + torch.rand_like(scores)).argmax(1) if discrete else scores.tanh()).cpu().numpy()

    return act


LEARNERS = {"": ready_made, "delivery": delivering, "policy": policy}
