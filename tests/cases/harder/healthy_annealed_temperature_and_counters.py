"""A temperature anneals four decades to a floor while token and FLOP counters grow."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.Adam(model.parameters(), lr=0.01)
temperature, flops = torch.ones(()), torch.zeros(())
for step in range(200):
    temperature = (temperature * 0.93).clamp(min=1e-4)
    flops += 1e15 * (step + 1)
    logits = model(torch.randn(8, 4))
    choice = torch.multinomial((logits.detach() / temperature).softmax(1), 1)
    loss = F.cross_entropy(logits, choice.squeeze(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
