"""A row masked by new_full and triu is all -inf; its logsumexp is dropped from the loss but
its backward is NaN."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    scores = model(torch.randn(4, 4))
    bias = scores.new_full((4, 4), float("-inf")).triu(0 if step == 6 else 1)
    partition = (scores + bias).logsumexp(1)  # ORIGIN
    loss = partition[1:].mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
