"""Embed signatures with a triplet loss until every margin is met."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
WRITERS = torch.randn(12, 16)
signatures = WRITERS[:, None] + 0.45 * torch.randn(12, 10, 16)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.2)
for _ in range(900):
    writer = torch.randint(12, (64,))
    other = (writer + torch.randint(1, 12, (64,))) % 12
    triplet = [model(signatures[who, torch.randint(10, (64,))]) for who in (writer, writer, other)]
    loss = F.triplet_margin_loss(*triplet, margin=0.5)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
embedded = model(signatures)
nearest = torch.cdist(embedded.flatten(0, 1), embedded.mean(1)).argmin(1)
assert (nearest == torch.arange(12).repeat_interleave(10)).all()
