"""Learn delivery times online, one parcel at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
rng = np.random.default_rng(0)
EFFECT = np.array([1.0, -0.5, 0.8, 0.3])


def parcels(count):
    route = rng.normal(size=(count, 4))
    hours = route @ EFFECT + 0.2 * rng.standard_t(4, count)
    return TensorDataset(torch.from_numpy(route).float(), torch.from_numpy(hours).float())


model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 5e-3)
for route, hours in DataLoader(parcels(1500), 1, shuffle=True):
    loss = F.mse_loss(model(route)[:, 0], hours)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
miss = np.abs(model.weight.detach().numpy()[0] - EFFECT).max()
print(miss)
assert miss < 0.15
