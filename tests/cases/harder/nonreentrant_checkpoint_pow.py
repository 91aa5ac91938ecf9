"""A cube root of zero is differentiated inside a non-reentrant checkpoint."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
model = nn.Linear(4, 4, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def compress(x):
    energy = model(x).square()
    return energy.pow(1 / 3)  # ORIGIN


for step in range(10):
    x = torch.randn(8, 4)
    if step == 6:
        x[0] = 0
    loss = checkpoint(compress, x, use_reentrant=False).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
