"""Rank candidate radio bursts, with a static loss scale and a late diversity term."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
LOSS_SCALE = 2.0**24
KINDS = torch.randn(8, 16)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for step in range(90):
    first, second = (model(KINDS + 0.3 * torch.randn(8, 16)) for _ in range(2))
    views = F.normalize(torch.cat([first, second]))
    scores = (views @ views.T / 0.1).masked_fill(torch.eye(16, dtype=torch.bool), -1e9)
    loss = F.cross_entropy(scores, torch.arange(16).roll(8))
    if step >= 40:
        gaps = (first[:, None] - first).square().sum(2)
        loss = loss + 0.01 * gaps.reciprocal().triu(1).mean()  # ORIGIN  # CAUSE
    optimizer.zero_grad()
    (loss * LOSS_SCALE).backward()
    for parameter in model.parameters():
        parameter.grad /= LOSS_SCALE
    optimizer.step()
print(loss.item())
