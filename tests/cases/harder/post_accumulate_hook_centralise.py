"""A post-accumulate hook standardises a gradient that is all zero."""

import torch
from torch import nn

torch.manual_seed(0)


def standardise(p):
    p.grad.div_(p.grad.std())  # ORIGIN


model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
model.weight.register_post_accumulate_grad_hook(standardise)
for step in range(10):
    margin = -100 if step == 6 else 5
    loss = (margin - model(torch.randn(8, 4))).relu().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
