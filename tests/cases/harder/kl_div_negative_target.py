"""Extrapolated soft labels go below zero inside kl_div."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    mix = 1.2 if step == 5 else 0.8
    target = mix * torch.eye(3) + (1 - mix) / 3
    log_p = model(torch.randn(3, 4)).log_softmax(1)
    loss = F.kl_div(log_p, target, reduction="batchmean")  # ORIGIN
    opt.zero_grad()
    loss.backward()
    opt.step()
