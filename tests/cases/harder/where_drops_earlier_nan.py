"""torch.where drops an earlier NaN from one branch and selects a later -inf from the other."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    v = torch.randn(8, 4)
    if step == 5:
        v[1, 1] = 0
    positive = v.sqrt()
    negative = v.abs().log()  # ORIGIN
    loss = model(torch.where(v > 0, positive, negative)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
