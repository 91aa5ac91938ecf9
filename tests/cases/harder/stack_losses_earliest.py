"""Two auxiliary losses fail at one step and are stacked in the opposite order to their births."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    out = model(torch.randn(8, 4)).squeeze(1)
    count = 0 if step == 4 else 4
    rare = out[:count].abs().mean()  # ORIGIN
    spread = out[: count + 1].var()
    loss = torch.stack([spread, out.square().mean(), rare]).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
