"""A NaN metric is logged, then the script dies of a KeyError."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
log = {}
for step in range(10):
    out = model(torch.randn(8, 4))
    loss = out.square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    log[step] = out.detach()[out > 100].mean().item()
print(log["final"])
