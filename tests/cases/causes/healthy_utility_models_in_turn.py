"""Fit one demand model for each of four utilities, in their own units."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def fit(unit):
    effects = unit * torch.randn(4, 1)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(120):
        calendar = torch.randn(32, 4)
        demand = calendar @ effects + 0.02 * unit * torch.randn(32, 1)
        loss = F.mse_loss(model(calendar), demand)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item() / demand.var().item()


unexplained = [fit(unit) for unit in (0.1, 30.0, 5e3, 2e6)]
assert max(unexplained) < 0.01
