"""Predict daily boiler repair call-outs from weather station records."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
MEAN, STD = torch.tensor([9.0, 5.0, 70.0]), torch.tensor([6.0, 2.0, 12.0])


def read_station(days):
    weather = rng.normal([9, 5, 70], [6, 2, 12], (days, 3))
    callouts = rng.poisson(np.exp(1 - 0.12 * (weather[:, 0] - 9)))
    weather[1711, 0] = -9999
    return weather, callouts


def poisson_loss(log_rate, counts):
    rate = log_rate.exp()  # ORIGIN
    return (rate - counts * log_rate).mean()


weather, callouts = read_station(2400)
features = torch.tensor(weather, dtype=torch.float32)  # CAUSE
counts = torch.tensor(callouts, dtype=torch.float32)
model = nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters(), 3e-2)
for start in range(0, len(features), 16):
    x = (features[start : start + 16] - MEAN) / STD
    loss = poisson_loss(model(x)[:, 0], counts[start : start + 16])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
