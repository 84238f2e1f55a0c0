"""REINFORCE on CartPole, with whole episodes from an EpisodePool."""

import gymnasium
import numpy as np
import torch
from torch import nn

from safevec import EpisodePool


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, observation):
        return torch.multinomial(self.logits(observation).softmax(-1), 1)[0]


torch.manual_seed(0)
policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=2e-2)

with EpisodePool(lambda: gymnasium.make("CartPole-v1"), policy, seed=0) as pool:
    for update in range(1, 26):
        episodes = pool.collect(16, horizon=200)
        observations = torch.from_numpy(np.concatenate([episode.observations[:-1] for episode in episodes]))
        actions = torch.from_numpy(np.concatenate([episode.actions for episode in episodes]))
        returns = torch.from_numpy(np.concatenate([episode.returns(0.99) for episode in episodes]))

        log_probs = torch.distributions.Categorical(logits=policy.logits(observations)).log_prob(actions)
        optimizer.zero_grad()
        (-log_probs * (returns - returns.mean()) / returns.std()).mean().backward()
        optimizer.step()
        if update % 5 == 0:
            print(f"update {update}: mean return {np.mean([episode.rewards.sum() for episode in episodes]):.0f}")
