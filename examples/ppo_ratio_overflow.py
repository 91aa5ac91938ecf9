"""Gaussian PPO that scores the clipped action, not the one it sampled."""

import torch
from torch import nn
from torch.distributions import Normal

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
STD = 0.03


def action_distribution(states):
    return Normal(policy(states), STD)


for iteration in range(300):
    states = torch.randn(128, 4)
    with torch.no_grad():
        behaviour = action_distribution(states)
        actions = behaviour.sample().clamp(-1, 1)
        old_logp = behaviour.log_prob(actions).sum(-1)
        rewards = -(actions - 2 * states[:, :2]).square().sum(-1)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-8)

    for _ in range(4):
        logp = action_distribution(states).log_prob(actions).sum(-1)
        ratio = torch.exp(logp - old_logp)
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        loss = -surrogate.mean()

        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
        optimizer.step()

    if iteration % 10 == 0:
        print(f"iteration {iteration:3d}  loss {loss.item():+.4f}")
