"""Many unused NaN next-states of terminal transitions share a buffer with one harmful NaN."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
next_states, alive, size = torch.zeros(200, 4), torch.zeros(200, dtype=torch.bool), 0
for step in range(14):
    for t in range(10):
        level = torch.rand(4) + 0.5
        if (step, t) == (9, 4):
            level[0] = -0.1
        if t % 2:
            next_states[size] = torch.zeros(4) / 0
        else:
            next_states[size] = level.log()  # ORIGIN
            alive[size] = True
        size += 1
    loss = model(next_states[alive]).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
