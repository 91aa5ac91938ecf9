"""Classify pollen grains in two stages, the second with a fresh optimizer."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
SPECIES = torch.randn(10, 24)
model = nn.Sequential(nn.Linear(24, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 10))


def train(optimizer, steps, decay):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
    for _ in range(steps):
        species = torch.randint(10, (64,))
        grains = SPECIES[species] + 0.8 * torch.randn(64, 24)
        loss = F.cross_entropy(model(grains), species)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return loss.item()


train(torch.optim.Adam(model.parameters(), 3e-3), 200, 0.995)
print(train(torch.optim.RMSprop(model.parameters(), 0.1), 100, 0.8))
