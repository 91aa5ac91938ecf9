"""Missing targets are dropped by nanmean of an L1 error, whose gradient stays finite."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(12):
    y = torch.randn(8, 1)
    y[:2] = torch.nan
    loss = (model(torch.randn(8, 4)) - y).abs().nanmean()
    opt.zero_grad()
    loss.backward()
    opt.step()
