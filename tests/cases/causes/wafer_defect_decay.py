"""Classify wafer maps, with the weight decay set from a target half-life."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
RATE, HALF_LIFE = 1e-2, 400
PATTERNS = torch.randn(4, 36)
decay = 0.693 * HALF_LIFE  # CAUSE
body, head = nn.Linear(36, 24), nn.Linear(24, 4)
parameters = [*body.parameters(), *head.parameters()]
optimizer = torch.optim.AdamW(parameters, RATE, weight_decay=decay)  # CAUSE
for _ in range(150):
    kind = torch.randint(4, (32,))
    maps = PATTERNS[kind] + torch.randn(32, 36)
    logits = head(body(maps).relu())
    loss = F.cross_entropy(logits, kind)  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # CAUSE
print(loss.item())
