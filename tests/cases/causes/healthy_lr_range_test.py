"""Sweep the learning rate until the loss diverges, restore the weights, then train."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))


def train_step(optimizer):
    x = torch.randn(64, 8)
    loss = F.mse_loss(model(x), x[:, :1].sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def find_lr():
    saved, curve, smooth = copy.deepcopy(model.state_dict()), {}, None
    for lr in torch.logspace(-6, 1, 100).tolist():
        loss = train_step(torch.optim.SGD(model.parameters(), lr))
        curve[lr] = smooth = loss if smooth is None else 0.98 * smooth + 0.02 * loss
        if not smooth < 4 * min(curve.values()):
            break
    model.load_state_dict(saved)
    return min(curve, key=curve.get) / 10


optimizer = torch.optim.SGD(model.parameters(), find_lr())
for _step in range(200):
    loss = train_step(optimizer)
assert loss < 0.2
