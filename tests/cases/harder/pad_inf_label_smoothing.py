"""Logits padded with -inf give an infinite loss once smoothing starts; the deliberate pad is
the only birth."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
vocabulary_bias = F.pad(torch.zeros(3), (0, 1), value=float("-inf"))  # ORIGIN
for step in range(10):
    logits = F.pad(model(torch.randn(8, 4)), (0, 1)) + vocabulary_bias
    smoothing = 0.1 if step >= 6 else 0.0
    loss = F.cross_entropy(logits, torch.randint(3, (8,)), label_smoothing=smoothing)
    opt.zero_grad()
    loss.backward()
    opt.step()
