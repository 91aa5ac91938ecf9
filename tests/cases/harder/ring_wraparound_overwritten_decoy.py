"""A ring buffer's first NaN is overwritten before replay starts; a later one wraps around and
is sampled."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
ring, head = torch.zeros(12, 4), 0
for step in range(14):
    raw = torch.rand(5, 4)
    if step in (1, 7):
        raw[3] = 0
    rows = raw / raw.sum(1, keepdim=True)  # ORIGIN
    ring[(head + torch.arange(5)) % 12] = rows
    head = (head + 5) % 12
    x = ring[:6] if step >= 9 else torch.rand(6, 4)
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
