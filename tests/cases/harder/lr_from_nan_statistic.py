"""The std of one value leaves through float() and becomes the learning rate."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    errors = model(torch.randn(1 if step == 6 else 8, 4)).square()
    noise = float(errors.detach().std())  # ORIGIN
    opt.param_groups[0]["lr"] = 0.05 / (1 + noise)
    loss = errors.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
