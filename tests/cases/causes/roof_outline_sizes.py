"""Estimate the solar yield of roofs from their outlines in aerial photographs."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def survey(district):
    largest = 90 + 2 * district
    sides = torch.randint(20, largest, (24, 2), dtype=torch.int16)  # CAUSE
    pitch = torch.rand(24)
    return sides, pitch, sides.float().mean(1) / 100 * pitch.cos()


model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for district in range(80):
    sides, pitch, energy = survey(district)
    area = sides[:, 0] * sides[:, 1]  # CAUSE
    size = (area / 1e4).sqrt()  # ORIGIN
    loss = F.mse_loss(model(torch.stack([size, pitch], 1))[:, 0], energy)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
