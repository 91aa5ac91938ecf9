"""Nearest-neighbour loss with an Inf diagonal, cdist at zero distance and std of a constant."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(12):
    x = torch.randn(8, 4)
    z = F.normalize(model(x), dim=1)
    distances = torch.cdist(z, z) + torch.diag(torch.full((8,), torch.inf))
    loss = -distances.min(1).values.mean() + (z[:, 0] * 0).std()
    opt.zero_grad()
    loss.backward()
    opt.step()
