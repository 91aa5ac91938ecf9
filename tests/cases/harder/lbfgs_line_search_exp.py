"""Unscaled exposures overflow a Poisson rate inside an L-BFGS closure."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
w = nn.Parameter(torch.zeros(2))
opt = torch.optim.LBFGS([w], max_iter=4)
x = torch.rand(16, 2)
counts = (x.sum(1) * 1.5).exp().round()


def closure():
    opt.zero_grad()
    eta = x @ w
    loss = F.poisson_nll_loss(eta, counts)  # ORIGIN
    loss.backward()
    return loss


for step in range(6):
    if step == 3:
        x = x * 1000
    opt.step(closure)
