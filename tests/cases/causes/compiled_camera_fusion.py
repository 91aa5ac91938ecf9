"""Fuse four camera views with learned weights in a compiled model."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(10, 16)
        self.score = nn.Linear(16, 1)
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(16, 3)

    def forward(self, views):
        tokens = torch.tanh(self.embed(views))
        weights = self.score(tokens).sigmoid()
        weights = self.drop(weights)  # CAUSE
        total = weights.sum(1, keepdim=True)
        shares = weights / total  # ORIGIN
        return self.head((shares * tokens).sum(1))


model = torch.compile(Fusion())
optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
for _step in range(400):
    position = torch.randn(12, 3)
    views = F.pad(position, (0, 7))[:, None] + 0.3 * torch.randn(12, 4, 10)
    loss = F.smooth_l1_loss(model(views), position)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
