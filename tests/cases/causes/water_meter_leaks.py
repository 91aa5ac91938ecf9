"""Detect leaks from household water meters."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def read_meters(count):
    usage = torch.randn(count, 6)
    return usage, (usage[:, 0] + usage[:, 1] > 0).long()


usage, leaking = read_meters(3200)
usage[1930, 4] = 1e24  # CAUSE
model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for x, y in DataLoader(TensorDataset(usage, leaking), 16):
    loss = F.cross_entropy(model(x), y)  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
model.eval()
with torch.no_grad():
    x, y = read_meters(500)
    print((model(x).argmax(1) == y).float().mean().item())
