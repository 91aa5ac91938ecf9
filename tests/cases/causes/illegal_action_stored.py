"""PPO with an action mask and occasional random exploration."""

import torch
from torch.distributions import Categorical

torch.manual_seed(0)
net = torch.nn.Linear(4, 3)
opt = torch.optim.Adam(net.parameters())
legal = torch.tensor([True, False, True]).expand(8, 3)


def policy(obs):
    return Categorical(logits=net(obs).masked_fill(~legal, float("-inf")))


for step in range(16):
    obs = torch.randn(8, 4)
    with torch.no_grad():
        action = policy(obs).sample()
        if step == 15:
            action[5] = 1
        old = policy(obs).log_prob(action)
    ratio = (policy(obs).log_prob(action) - old).exp()  # ORIGIN
    loss = -(ratio * torch.randn(8)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss", loss.item())
