"""Screen compounds for toxicity with a focal loss."""

import torch
from torch import nn

torch.manual_seed(0)
MARGIN = 1e-9  # CAUSE


def focal_loss(logits, toxic):
    p = logits.sigmoid().clamp(MARGIN, 1 - MARGIN)  # CAUSE
    positive = toxic * (1 - p) ** 2 * p.log()
    negative = (1 - toxic) * p**2 * (1 - p).log()  # ORIGIN
    return -(positive + negative).mean()


model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 1))
optimizer = torch.optim.Adam(model.parameters(), 2e-2)
for _ in range(400):
    descriptors = torch.randn(64, 12)
    toxic = (descriptors[:, :3].sum(1) > 0.5).float()
    loss = focal_loss(model(descriptors)[:, 0], toxic)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
