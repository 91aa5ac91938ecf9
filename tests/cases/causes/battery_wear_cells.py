"""Estimate battery wear from charging statistics."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def read_cells(count):
    statistics = torch.randn(count, 5)
    wear = statistics @ torch.tensor([0.8, -0.5, 0.3, 0.2, 0.0]) + 0.03 * torch.randn(count)
    statistics[3301, 1] = 3700
    return TensorDataset(statistics, wear)


model = nn.Linear(5, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for statistics, wear in DataLoader(read_cells(4800), 16):
    loss = F.mse_loss(model(statistics)[:, 0], wear)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
