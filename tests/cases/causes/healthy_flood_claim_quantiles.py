"""Fit the median of flood claims whose noise has a Pareto tail."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
EFFECTS = torch.tensor([1.0, -2.0, 0.5])
model = nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters(), 3e-2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, 900)
for _ in range(900):
    exposure = torch.randn(8, 3)
    claim = exposure @ EFFECTS + (1 - torch.rand(8)) ** -1.1
    loss = F.l1_loss(model(exposure)[:, 0], claim)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
assert (model.weight[0] - EFFECTS).abs().max() < 0.2
