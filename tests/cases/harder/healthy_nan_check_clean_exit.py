"""Early stopping tests a NaN metric and exits with status 0."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    loss = model(torch.randn(8, 4)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    correlation = torch.corrcoef(torch.randn(2, 8) * (step < 7))[0, 1]
    if correlation.isnan():
        sys.exit(0)
