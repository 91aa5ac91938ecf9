"""Tag documents of very different lengths, accumulating gradients to a token budget."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
TAGS, BUDGET = torch.randint(5, (60,)), 3000
model = nn.Sequential(nn.Embedding(60, 12), nn.Linear(12, 5))
optimizer = torch.optim.Adam(model.parameters(), 3e-2)
tokens = 0
for _ in range(1200):
    words = torch.randint(60, (int(2 ** (10.5 * torch.rand(()))),))
    F.cross_entropy(model(words), TAGS[words], reduction="sum").backward()
    tokens += len(words)
    if tokens >= BUDGET:
        for parameter in model.parameters():
            parameter.grad /= tokens
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        tokens = 0
assert (model(torch.arange(60)).argmax(1) == TAGS).all()
