"""A module forward hook normalises an all-zero activation."""

import torch
from torch import nn

torch.manual_seed(0)


def unit_length(module, args, output):
    return output / output.norm(dim=1, keepdim=True)  # ORIGIN


model = nn.Sequential(nn.Linear(4, 32, bias=False), nn.ReLU(), nn.Linear(32, 1))
model[1].register_forward_hook(unit_length)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    x = torch.randn(8, 4)
    if step == 5:
        x[7] = 0
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
