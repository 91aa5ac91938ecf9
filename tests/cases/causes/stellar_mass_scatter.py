"""Regress stellar luminosity on mass, later penalising the spread of the residuals."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
SOLAR_MASS, SOLAR_POWER = 1.989e30, 3.828e26


def read_stars(count):
    relative = 0.5 + 2 * torch.rand(count, 1)
    return relative * SOLAR_MASS, relative**3.5 * SOLAR_POWER


model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(120):
    mass, power = read_stars(32)
    predicted, target = model((mass / SOLAR_MASS).log()), (power / SOLAR_POWER).log()
    loss = F.mse_loss(predicted, target)
    if step >= 70:
        residual = predicted - target
        loss = loss + 0.1 * residual.var(1).mean()  # ORIGIN  # CAUSE
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
