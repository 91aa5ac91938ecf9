"""A NaN batch is tested and skipped; steps later an unrelated shape error ends the run."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    x = torch.randn(8, 5 if step == 9 else 4)
    if step == 3:
        x = x.log()
    loss = model(x).square().mean()
    if not torch.isfinite(loss):
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
