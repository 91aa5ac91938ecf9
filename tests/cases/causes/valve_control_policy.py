"""Learn a Gaussian policy that sets two valves."""

import torch
from torch import nn
from torch.distributions import Normal

torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(4, 2)
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, state):
        return Normal(torch.tanh(self.mean(state)), self.log_std.exp(), validate_args=False)


def plant(state, action):
    opening = action.clamp(-1, 1)
    return -(opening - 0.5 * state[:, :2].tanh()).square().mean(1)


policy = Policy()
groups = [{"params": policy.mean.parameters()}, {"params": [policy.log_std], "lr": 0.1}]
optimizer = torch.optim.Adam(groups, 3e-3)
for _update in range(600):
    state = torch.randn(64, 4)
    dist = policy(state)
    action = dist.sample()
    reward = plant(state, action)
    log_prob = dist.log_prob(action).sum(1)  # ORIGIN
    entropy = dist.entropy().sum(1).mean()  # CAUSE
    loss = -((reward - reward.mean()) * log_prob).mean() - 0.5 * entropy  # CAUSE
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # CAUSE
print(loss.item(), reward.mean().item())
