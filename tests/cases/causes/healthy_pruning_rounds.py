"""Prune a gas sensor's calibration network in rounds, retraining after each."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 48), nn.Tanh(), nn.Linear(48, 1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for amount in (0.0, 0.5, 0.5, 0.4):
    for layer in (model[0], model[2]):
        prune.l1_unstructured(layer, "weight", amount)
    for _ in range(250):
        readings = torch.randn(64, 6)
        gas = readings[:, 0].tanh() + 0.5 * readings[:, 1] + 0.02 * torch.randn(64)
        loss = F.mse_loss(model(readings)[:, 0], gas)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
assert loss.item() < 0.01
