"""A replay buffer starts as NaN and only written rows are sampled."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
memory = torch.full((64, 4), torch.nan)
for step in range(14):
    memory.index_put_((torch.arange(4) + 4 * step,), torch.randn(4, 4))
    loss = model(memory[torch.randint(4 * step + 4, (8,))]).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
