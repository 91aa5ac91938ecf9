"""Evaluate a corridor walk by online TD learning, with one large final reward."""

import torch
from torch import nn

torch.manual_seed(0)
CELLS, DISCOUNT, PRIZE = 12, 0.95, 500.0
values = nn.Embedding(CELLS, 1)
nn.init.zeros_(values.weight)
optimizer = torch.optim.SGD(values.parameters(), 0.25)
for _ in range(70):
    for cell in torch.arange(CELLS):
        with torch.no_grad():
            last = cell == CELLS - 1
            target = PRIZE + torch.randn(1) if last else DISCOUNT * values(cell + 1)
        loss = (values(cell) - target).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
exact = PRIZE * DISCOUNT ** torch.arange(CELLS - 1, -1, -1)
assert torch.allclose(values.weight[:, 0], exact, rtol=0.02)
