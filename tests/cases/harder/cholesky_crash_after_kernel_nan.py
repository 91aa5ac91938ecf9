"""A rounding-negative squared distance gives a NaN kernel, and cholesky raises."""

import torch
from torch import nn

torch.manual_seed(0)
scale = nn.Parameter(torch.zeros(()))
opt = torch.optim.Adam([scale], lr=0.05)
for step in range(10):
    x = torch.randn(12, 3) + (300 if step == 6 else 0)
    squares = x.square().sum(1)
    distance = (squares[:, None] + squares - 2 * x @ x.T + 1e-4).sqrt()  # ORIGIN
    kernel = (-distance * scale.exp()).exp() + 0.1 * torch.eye(12)
    loss = torch.linalg.cholesky(kernel).diagonal().log().sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
