"""An early NaN is cleaned by a masked assignment; the same tensor then gets a NaN from acos_."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    raw = torch.rand(8, 4)
    raw[0] = 0
    x = raw / raw.norm(dim=1, keepdim=True)
    x[x.isnan()] = 0
    if step == 6:
        x[2, 1] = 1.0001
    x.acos_()  # ORIGIN
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
