"""A -inf kept in a class attribute returns as a scalar while a harmless NaN metric is logged
every step."""

import torch
from torch import nn

torch.manual_seed(0)


class Config:
    offset = 0.0


model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
history = []
for step in range(10):
    out = model(torch.randn(8, 4))
    rate = torch.tensor(0.0 if step == 6 else 0.5)
    Config.offset = rate.log().item()  # ORIGIN
    history.append(out.detach()[out > 100].mean().item())
    loss = (out - Config.offset).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
