"""Fit a terrain profile with a snapshot ensemble over cosine restarts."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
position = torch.linspace(-2, 2, 128)[:, None]
height = (2 * position).sin() + 0.3 * position
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), 3e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 180)
snapshots = []
for _ in range(5):
    for _ in range(180):
        rows = torch.randint(128, (32,))
        loss = F.mse_loss(model(position[rows]), height[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    snapshots.append(model(position).detach())
assert F.mse_loss(torch.stack(snapshots).mean(0), height) < 1e-3
