"""Predict a turbine's output, with an exponential learning rate schedule."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.LeakyReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1 / 0.98)
for step in range(560):
    weather = torch.randn(64, 4)
    power = (2 * weather[:, 0]).sigmoid() + 0.1 * weather[:, 1] + 0.05 * torch.randn(64)
    loss = F.mse_loss(model(weather)[:, 0], power)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step >= 100:
        scheduler.step()
print(loss.item())
