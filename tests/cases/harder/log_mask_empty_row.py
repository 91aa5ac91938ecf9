"""log(mask) is harmless until a row is empty; log 0 is not a written constant, so it is the
origin."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    legal = torch.ones(8, 4)
    legal[:, 3] = 0
    if step == 6:
        legal[2] = 0
    bias = legal.log()  # ORIGIN
    loss = (model(torch.randn(8, 4)) + bias).softmax(1)[:, 0].mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
