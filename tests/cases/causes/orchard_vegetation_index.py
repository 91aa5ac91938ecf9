"""Predict orchard yield from red and near-infrared reflectance."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


def read_flight(flight):
    vigour = rng.uniform(0, 1, (16, 1))
    red = rng.uniform(0.08, 0.12, (16, 9))
    infrared = 0.3 + 0.4 * vigour + rng.normal(0, 0.02, (16, 9))
    haze = 0.001 * flight  # CAUSE
    return red - haze, infrared - haze, vigour  # CAUSE


def vegetation_index(red, infrared):
    return np.log(infrared / red)  # ORIGIN  # CAUSE


model = nn.Sequential(nn.Linear(9, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for flight in range(100):
    red, infrared, vigour = read_flight(flight)
    index = vegetation_index(red, infrared)
    centred = index - index.mean()
    features = torch.tensor(centred, dtype=torch.float32)  # ORIGIN
    loss = F.mse_loss(model(features), torch.tensor(vigour, dtype=torch.float32))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
