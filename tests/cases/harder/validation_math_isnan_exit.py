"""An empty validation split gives NaN, which the script tests with math.isnan before exiting
1."""

import math
import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    loss = model(torch.randn(8, 4)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        score = model(torch.randn(0 if step == 7 else 8, 4)).abs().mean().item()  # ORIGIN
    if math.isnan(score):
        sys.exit(1)
