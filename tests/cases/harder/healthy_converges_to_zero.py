"""Noise-free regression whose loss and gradients fall by some thirty decades."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(64, 4)
for _ in range(250):
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
