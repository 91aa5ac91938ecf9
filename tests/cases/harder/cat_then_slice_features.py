"""A NaN diagnostic column is concatenated to the features and sliced off; a later Inf stays."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    snr = torch.zeros(8, 1) / torch.zeros(8, 1)
    power = torch.rand(8, 4) + 0.1
    if step == 7:
        power[3, 0] = 0
    gain = power.rsqrt()  # ORIGIN
    record = torch.cat([snr, gain], 1)
    loss = model(record[:, 1:]).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
