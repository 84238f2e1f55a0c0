"""PPO in plain torch learns CartPole while its workers segfault."""

import ctypes
import random

import gymnasium
import numpy as np
import torch
from torch import nn

from safevec import SafeVectorEnv

ENVS = 8
ROLLOUT = 128
UPDATES = 30
GAMMA = 0.99
LAMBDA = 0.95


class Segfaults(gymnasium.Wrapper):
    def step(self, action):
        if random.random() < 1 / 3000:
            ctypes.string_at(0)
        return self.env.step(action)


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


torch.manual_seed(0)
actor = network(2)
critic = network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=2e-3)
safe = SafeVectorEnv([lambda: Segfaults(gymnasium.make("CartPole-v1"))] * ENVS, device="cpu", n_workers="auto")
observations, _ = safe.reset(seed=0)
resetting = torch.zeros(ENVS, dtype=torch.bool)
scores = torch.zeros(ENVS)
finished = []

for update in range(1, UPDATES + 1):
    steps = []
    with torch.no_grad():
        for _ in range(ROLLOUT):
            choice = torch.distributions.Categorical(logits=actor(observations))
            actions = choice.sample()
            following, rewards, terminated, truncated, info = safe.step(actions)
            crashed = torch.as_tensor(info.get("safevec.crash", np.zeros(ENVS, bool)))
            # Neither a crash step nor the reset after an episode's end really happened: leave both out.
            real = ~(crashed | resetting)
            resetting = terminated | truncated
            values = critic(observations)[:, 0]
            surprise = rewards.float() + GAMMA * critic(following)[:, 0] * ~terminated - values
            steps.append((observations, actions, choice.log_prob(actions), values, surprise * real, real, resetting))
            observations = following
            scores += rewards.float()
            finished += scores[resetting & ~crashed].tolist()
            scores[resetting] = 0

    seen, taken, old_log_probs, values, advantages, real, ended = map(torch.stack, zip(*steps, strict=True))
    for step in reversed(range(ROLLOUT - 1)):
        advantages[step] += GAMMA * LAMBDA * ~ended[step] * advantages[step + 1]
    seen, taken, old_log_probs, values, advantages = (
        each[real] for each in (seen, taken, old_log_probs, values, advantages)
    )
    targets = values + advantages
    advantages = (advantages - advantages.mean()) / advantages.std()

    for _ in range(8):
        for batch in torch.randperm(len(seen)).split(256):
            log_probs = torch.distributions.Categorical(logits=actor(seen[batch])).log_prob(taken[batch])
            ratio = (log_probs - old_log_probs[batch]).exp()
            gain = torch.min(ratio * advantages[batch], ratio.clamp(0.8, 1.2) * advantages[batch]).mean()
            loss = nn.functional.mse_loss(critic(seen[batch])[:, 0], targets[batch]) - gain
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    if update % 5 == 0:
        print(f"update {update}: {len(safe.crashes)} crashes so far, mean return {np.mean(finished[-20:]):.0f}")

safe.close()
