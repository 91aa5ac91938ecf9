"""Predict the value of shopping baskets with attention pooling."""

import torch
from torch import nn

torch.manual_seed(0)


class BasketModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(50, 16)
        self.score = nn.Linear(16, 1)
        self.head = nn.Linear(16, 1)

    def forward(self, baskets):
        tokens = self.items(baskets)
        scores = self.score(tokens)[..., 0].masked_fill(baskets == 0, -1e30)
        pooled = (scores.softmax(1)[..., None] * tokens).sum(1)
        return self.head(pooled)[:, 0]


def criterion(prediction, value, power):
    error = prediction - value
    return error.pow(power).mean()  # ORIGIN  # CAUSE


prices = torch.randn(50)
model = BasketModel()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=40)
for step in range(80):
    sizes = torch.randint(2, 9, (32, 1))
    baskets = torch.randint(1, 50, (32, 8)) * (torch.arange(8) < sizes)
    value = (prices[baskets] * (baskets > 0)).sum(1) / sizes[:, 0]
    loss = criterion(model(baskets), value, 2 if step < 40 else 1.5)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
print(loss.item())
