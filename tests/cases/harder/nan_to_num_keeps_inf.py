"""A cleaning step removes an earlier NaN but leaves a later Inf in the same tensor."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    readings = torch.randn(8, 2)
    roots = readings.sqrt()
    logs = torch.randn(8, 2)
    if step == 6:
        logs[0, 0] = 120
    levels = logs.exp()  # ORIGIN
    x = torch.cat([roots, levels], 1)
    x = x.masked_fill(x.isnan(), 0)
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
