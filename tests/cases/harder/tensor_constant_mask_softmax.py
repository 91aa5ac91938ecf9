"""A mask made with torch.where and torch.tensor(-math.inf) hides a whole row."""

import math

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
NEG = torch.tensor(-math.inf)
for step in range(10):
    lengths = torch.randint(1, 4, (8, 1))
    if step == 7:
        lengths[0] = 0
    scores = torch.where(torch.arange(4) < lengths, model(torch.randn(8, 4)), NEG)
    attention = scores.softmax(1)  # ORIGIN
    loss = attention[:, 0].mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
