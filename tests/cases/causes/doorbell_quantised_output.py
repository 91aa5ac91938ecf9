"""Train a doorbell's exposure control, then fine-tune it with 8-bit outputs."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def quantise(values):
    return (values * 32).round().clamp(-128, 127) / 32


model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
for step in range(400):
    zones = torch.randn(32, 8)
    exposure = zones[:, :2].abs().sum(1) - zones[:, 2] * zones[:, 3]
    predicted = model(zones)[:, 0]
    if step >= 80:
        predicted = quantise(predicted)
    loss = F.mse_loss(predicted, exposure)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
