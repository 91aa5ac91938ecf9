"""Gaussian PPO whose entropy term has the wrong sign, so log_std keeps sinking."""

import torch
from torch import nn
from torch.distributions import Normal

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)


def action_distribution(states):
    mean, log_std = policy(states).unbind(-1)
    return Normal(mean, log_std.exp())


for iteration in range(400):
    states = torch.randn(64, 4)
    with torch.no_grad():
        behaviour = action_distribution(states)
        actions = behaviour.sample()
        old_logp = behaviour.log_prob(actions)
        rewards = -(actions - 0.5 * states[:, 0]).square()
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-8)

    for _ in range(4):
        dist = action_distribution(states)
        logp = dist.log_prob(actions)
        ratio = (logp - old_logp).exp()
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        loss = -surrogate.mean() + 0.5 * dist.entropy().mean()

        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
        optimizer.step()

    if iteration % 10 == 0:
        print(f"iteration {iteration:3d}  loss {loss.item():+.4f}")
