"""A trained parameter holds deliberate -inf for forbidden transitions."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
transitions = nn.Parameter(torch.randn(4, 4))
with torch.no_grad():
    transitions[:, 0] = float("-inf")
opt = torch.optim.Adam([transitions], lr=0.05)
for _ in range(12):
    loss = F.cross_entropy(transitions[torch.randint(4, (8,))], torch.randint(1, 4, (8,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
