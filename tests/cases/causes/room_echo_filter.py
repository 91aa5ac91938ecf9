"""Identify a room's echo filter with SGD and a rising momentum."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
TAPS = 16
ROOM = torch.randn(1, 1, TAPS) * 0.8 ** torch.arange(TAPS)


def momentum_at(step):
    return 0.8 + 0.2 * step / 200


def record():
    played = torch.randn(8, 1, 96)
    heard = F.conv1d(played, ROOM)
    return played, heard + 0.05 * torch.randn_like(heard)


model = nn.Conv1d(1, 1, TAPS, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=momentum_at(0))
for step in range(420):
    for group in optimizer.param_groups:
        group["momentum"] = momentum_at(step)
    played, heard = record()
    loss = F.mse_loss(model(played), heard)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
