"""Fine-tune a regressor with a constant, then linearly decaying, learning rate."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def make_scheduler(optimizer, hold=50, decay=50):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1 - max(0, i - hold) / decay)


def training_loss(model):
    x = torch.randn(32, 10)
    return F.mse_loss(model(x), x[:, :1].sin())  # ORIGIN


model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
scheduler = make_scheduler(optimizer)
for _step in range(200):
    loss = training_loss(model)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # CAUSE
    scheduler.step()  # CAUSE
print(loss.item())
