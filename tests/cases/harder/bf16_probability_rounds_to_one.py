"""A confident sigmoid rounds to 1 in bfloat16, so log1p(-p) is -inf."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1).bfloat16()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10):
    p = (model(torch.randn(8, 4).bfloat16()) + (9 if step == 6 else 0)).sigmoid()
    loss = -torch.log1p(-p).mean()  # ORIGIN
    opt.zero_grad()
    loss.backward()
    opt.step()
