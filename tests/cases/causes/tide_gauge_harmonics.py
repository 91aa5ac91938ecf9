"""Fit tidal harmonics to the readings of a harbour gauge."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
SETTINGS = {"lr": 0.01, "momentum": 1.9, "nesterov": True}  # CAUSE
PERIODS = torch.tensor([12.42, 12.0, 23.93, 25.82])
AMPLITUDES = torch.tensor([1.6, 0.5, 0.3, 0.2])


def readings(count):
    phase = 2 * torch.pi * 720 * torch.rand(count, 1) / PERIODS
    level = (AMPLITUDES * (phase + 0.7).sin()).sum(1) + 0.05 * torch.randn(count)
    return torch.cat([phase.sin(), phase.cos()], 1), level


model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), **SETTINGS)  # CAUSE
for _ in range(200):
    harmonics, level = readings(48)
    loss = F.mse_loss(model(harmonics)[:, 0], level)  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # CAUSE
print(loss.item())
