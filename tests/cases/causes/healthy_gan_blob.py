"""Train a small GAN on a two-dimensional Gaussian."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
CENTRE = torch.tensor([2.0, -1.0])


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


generator, critic = mlp(4, 2), mlp(2, 1)
generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), 4e-3, betas=(0.5, 0.999))
for _step in range(600):
    real = CENTRE + 0.5 * torch.randn(64, 2)
    fake = generator(torch.randn(64, 4))
    update(
        critic_optimizer, F.relu(1 - critic(real)).mean() + F.relu(1 + critic(fake.detach())).mean()
    )
    update(generator_optimizer, -critic(fake).mean())
with torch.no_grad():
    miss = (generator(torch.randn(2000, 4)).mean(0) - CENTRE).norm().item()
print(miss)
assert miss < 0.8
