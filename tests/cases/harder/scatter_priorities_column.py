"""One table holds a logging column with NaN and a weight column that later gets Inf through
scatter_."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
table = torch.ones(16, 2)
for step in range(12):
    slots = torch.randperm(16)[:4]
    hits = torch.zeros(4)
    table[slots, 0] = hits / hits.sum()
    visits = torch.full((4,), 0.0 if step == 6 else 2.0)
    weight = torch.ones(4) / visits  # ORIGIN
    loss = (model(torch.randn(16, 4)).squeeze(1).square() * table[:, 1].clone()).mean()
    table[:, 1].scatter_(0, slots, weight)
    opt.zero_grad()
    loss.backward()
    opt.step()
