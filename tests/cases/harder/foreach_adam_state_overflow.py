"""A finite gradient of 1e22 overflows Adam's second moment; the weights stay finite and
freeze."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters(), lr=1e-2, foreach=True)
for step in range(10):
    x = torch.randn(8, 4) * (1e22 if step == 6 else 1)
    loss = model(x).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()  # ORIGIN
