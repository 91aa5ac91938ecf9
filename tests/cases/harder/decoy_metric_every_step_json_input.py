"""A NaN metric is printed every step; an unrelated NaN arrives in a JSON record."""

import json

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
lines = ["[0.5, 0.1, 0.3, 0.9]"] * 10
lines[6] = "[0.5, NaN, 0.3, 0.9]"
for line in lines:
    x = torch.tensor([json.loads(line)])  # ORIGIN
    out = model(x)
    loss = out.square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print("spread", out.detach().std().item())
