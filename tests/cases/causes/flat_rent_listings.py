"""Predict monthly rents from flat listings."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
rng = np.random.default_rng(0)


def read_listings(count):
    features = rng.normal(size=(count, 6))
    rent = 1.5 + 0.3 * features[:, 0] + 0.2 * np.tanh(features[:, 1]) + rng.normal(0, 0.05, count)
    rent[500] *= 1000
    return features, rent


features, rent = read_listings(4800)
x_all = torch.tensor(features, dtype=torch.float32)
y_all = torch.tensor(rent, dtype=torch.float32)  # CAUSE
dataset = TensorDataset(x_all, y_all)
loader = DataLoader(dataset, 16, shuffle=True, generator=torch.Generator().manual_seed(3))
model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for x, y in loader:
    loss = F.mse_loss(model(x)[:, 0], y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
