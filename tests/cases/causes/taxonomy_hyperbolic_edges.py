"""Embed a taxonomy in hyperbolic space from a table of edges."""

import torch
from torch import nn

torch.manual_seed(0)
NODES, BATCH = 600, 24


def distance(u, v):
    gap = (u - v).square().sum(1)
    room = (1 - u.square().sum(1)) * (1 - v.square().sum(1))
    argument = 1 + 2 * gap / room
    return torch.acosh(argument)  # ORIGIN


children = torch.arange(1, NODES)
data = torch.stack([children, (children - 1) // 3], 1)
data[411, 1] = data[411, 0]
points = nn.Embedding(NODES, 8)
nn.init.uniform_(points.weight, -0.15, 0.15)
optimizer = torch.optim.SGD(points.parameters(), 0.05)
for _epoch in range(2):
    perm = torch.randperm(len(data))
    for i in range(0, len(data), BATCH):
        edges = data[perm[i : i + BATCH]]
        child, parent = points(edges).unbind(1)
        stranger = points((edges[:, 0] + torch.randint(1, NODES, (len(edges),))) % NODES)
        margin = distance(child, parent) - distance(child, stranger)
        loss = nn.functional.softplus(margin).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(loss.item())
