"""A buffer holds an early NaN in a row never sampled and a later -inf in a row that is."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
memory = torch.rand(32, 4)
for step in range(12):
    obs = torch.rand(2, 4) + 0.1
    if step == 2:
        held_out = (obs - 0.7).sqrt()
        memory.index_copy_(0, torch.tensor([30, 31]), held_out)
    if step == 5:
        obs[1, 2] = 0
    features = obs.log()  # ORIGIN
    memory.index_copy_(0, torch.tensor([2 * step, 2 * step + 1]), features)
    loss = model(memory[torch.arange(max(1, 2 * step - 4))]).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
