"""Learn a substitution cipher on an alphabet that grows whenever it is mastered."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
KEY = torch.randperm(32)
model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32))
optimizer = torch.optim.Adam(model.parameters(), 2e-2)
alphabet = 4
for _ in range(700):
    letters = torch.randint(alphabet, (64,))
    loss = F.cross_entropy(model(letters), KEY[letters])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if loss.item() < 2e-3:
        alphabet = min(2 * alphabet, 32)
assert (model(torch.arange(32)).argmax(1) == KEY).all()
