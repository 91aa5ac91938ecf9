"""A non-finite gradient norm makes the loop skip the update."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(12):
    loss = (model(torch.randn(8, 4)) * (step != 4)).square().sum().sqrt()
    opt.zero_grad()
    loss.backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        opt.step()
