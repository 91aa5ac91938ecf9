"""Predict the strength of concrete from its mix."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def read_mixes(count):
    mixes = torch.randn(count, 7)
    strength = mixes[:, 0] - 0.6 * mixes[:, 1].abs() + 0.1 * torch.randn(count)
    strength[612] = 42000  # CAUSE
    return TensorDataset(mixes, strength)  # CAUSE


model = nn.Sequential(nn.Linear(7, 32), nn.ELU(), nn.Linear(32, 32), nn.ELU(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
loader = DataLoader(read_mixes(1600), 16, shuffle=True)  # CAUSE
for mixes, strength in loader:  # CAUSE
    predicted = model(mixes)[:, 0]
    loss = F.mse_loss(predicted, strength)  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
