"""x**1.5 has a finite slope at 0, but the force loss needs its infinite curvature."""

import torch
from torch import nn

torch.manual_seed(0)
shift = nn.Parameter(torch.ones(1))
opt = torch.optim.SGD([shift], lr=0.01)
for step in range(10):
    overlap = torch.rand(8) + 0.1
    if step == 5:
        overlap[2] = 0
    overlap.requires_grad_()
    energy = (overlap * shift).pow(1.5).sum()  # ORIGIN
    (force,) = torch.autograd.grad(energy, overlap, create_graph=True)
    loss = (force - 1).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
