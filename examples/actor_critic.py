"""An actor-critic with an exploration bonus, on a bandit whose observations keep growing."""

import torch
from torch import nn

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(8, 16), nn.ELU(), nn.Linear(16, 16), nn.ELU(), nn.Linear(16, 3))
critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
parameters = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(parameters, lr=0.01)

for update in range(400):
    states = torch.rand(32, 8) * (1 + update / 20)
    logits = actor(states)
    policy = torch.distributions.Categorical(logits=logits)
    actions = policy.sample()
    rewards = (actions == 0).float() + 0.1 * torch.randn(32)
    values = critic(states).squeeze(-1)

    policy_loss = -(policy.log_prob(actions) * (rewards - values.detach())).mean()
    value_loss = (values - rewards).square().mean()
    probs = logits.softmax(-1)
    bonus = probs.sqrt().mean()
    loss = policy_loss + 0.5 * value_loss - 0.01 * bonus

    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, 0.5)
    optimizer.step()

    if update % 10 == 0:
        explored = rewards[actions != 0].mean()
        print(f"update {update:3d}  loss {loss.item():+.4f}  reward when exploring {explored:+.2f}")
