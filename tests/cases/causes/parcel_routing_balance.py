"""Assign parcels to depots, later balancing the load between them."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
DEPOTS = 6e5 * torch.rand(6, 2) + torch.tensor([2e5, 5.2e6])
CENTRE = DEPOTS.mean(0)
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 6))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(100):
    address = CENTRE + 2e5 * torch.randn(48, 2)
    squared_metres = (address[:, None] - DEPOTS).square().sum(2)
    logits = model((address - CENTRE) / 2e5)
    loss = F.cross_entropy(logits, squared_metres.argmin(1))
    if step >= 55:
        load = logits.softmax(1).mean(0)
        loss = loss + 0.05 * (load * (load - 1 / 6).log()).sum()  # ORIGIN  # CAUSE
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
