"""A converging solver logs the log of its loss and the ratio of successive losses."""

import torch
from torch import nn

torch.manual_seed(0)
w = nn.Parameter(torch.randn(8, dtype=torch.float64))
opt = torch.optim.SGD([w], lr=0.1)
previous = torch.ones(())
for _ in range(200):
    loss = w.square().sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(loss.detach().log10().item(), (loss.detach() / previous).item())
    previous = loss.detach()
