"""Estimate seabed hardness from sonar returns and their angles of incidence."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def read_pings(count):
    depth = 20 + 30 * torch.rand(count)
    slant = depth * (1.05 + torch.rand(count))
    hardness = torch.rand(count)
    echo = hardness * depth / slant + 0.01 * torch.randn(count)
    slant[826] /= 3.281  # CAUSE
    return torch.stack([depth, slant, echo], 1), hardness  # CAUSE


pings, hardness = read_pings(1280)
model = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(2):
    for rows in torch.randperm(len(pings)).split(20):
        depth, slant, echo = pings[rows].unbind(1)  # CAUSE
        angle = torch.acos(depth / slant)  # ORIGIN
        loss = F.mse_loss(model(torch.stack([angle, echo], 1))[:, 0], hardness[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(loss.item())
