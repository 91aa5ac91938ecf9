"""A frozen parameter in the optimizer holds log(mask)."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
model.prior = nn.Parameter(torch.tensor([1.0, 1.0, 0.0, 1.0]).log(), requires_grad=False)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(12):
    loss = F.cross_entropy(model(torch.randn(8, 4)) + model.prior, torch.randint(2, (8,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
