"""An EMA teacher is bias-corrected by 1 - decay**0 and first consulted after warm-up."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
teacher = copy.deepcopy(model).requires_grad_(False)
for step in range(10):
    with torch.no_grad():
        for t, p in zip(teacher.parameters(), model.parameters(), strict=True):
            corrected = p / (1 - 0.9**step)  # ORIGIN
            t.mul_(0.9).add_(corrected, alpha=0.1)
    x = torch.randn(8, 4)
    loss = F.mse_loss(model(x), teacher(x) if step >= 6 else x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
