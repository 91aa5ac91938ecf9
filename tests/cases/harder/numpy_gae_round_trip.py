"""An overflowed bonus goes through a NumPy discounting loop and returns as NaN advantages."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    novelty = torch.rand(8) * (400 if step == 5 else 1)
    bonus = novelty.exp()  # ORIGIN
    returns = np.cumsum(bonus.numpy()[::-1])[::-1]
    advantages = torch.from_numpy((returns - returns.mean()).copy())
    loss = (model(torch.randn(8, 4)).squeeze(1) * advantages).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
