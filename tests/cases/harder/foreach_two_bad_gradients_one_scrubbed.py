"""Two parameters get non-finite gradients; the earlier one is zeroed after a foreach scaling."""

import torch
from torch import nn

torch.manual_seed(0)
a, b = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))
opt = torch.optim.SGD([a, b], lr=0.01, momentum=0.9, foreach=True)
for step in range(10):
    first = ((a * 1e-30 if step == 6 else a) ** -0.27).sum() * 1e3  # ORIGIN
    second = b.sqrt().sum()
    opt.zero_grad()
    (first + second).backward()
    torch._foreach_mul_([a.grad, b.grad], 1e-3)
    b.grad.zero_()
    opt.step()
