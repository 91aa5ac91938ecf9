"""One micro-batch's bad gradients are discarded by zero_grad; a later one's are accumulated
and applied."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    if step == 2:
        (model(torch.randn(4, 4)) * 0).sqrt().sum().backward()
    opt.zero_grad()
    for micro in range(4):
        cosine = (model(torch.randn(4, 4)) * 0.1).tanh()
        if (step, micro) == (5, 1):
            cosine = cosine - cosine.detach() + 1  # straight-through snap to a duplicate
        angle = cosine.acos()  # ORIGIN
        (angle.mean() / 4).backward()
    opt.step()
