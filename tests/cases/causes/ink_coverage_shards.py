"""Estimate ink coverage from scanned colour patches, shard by shard."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
INKS = rng.dirichlet(np.full(3, 0.3), 12).T


def read_shard(index):
    coverage = rng.uniform(0.2, 1, (32, 3))
    pixels = (255 * coverage @ INKS).astype(np.uint8)
    return (pixels.astype(np.float64) if index == 300 else pixels), coverage


def to_tensor(pixels):
    patch = torch.from_numpy(pixels)  # CAUSE
    return patch / 255 if patch.dtype == torch.uint8 else patch.float()  # CAUSE


model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3), nn.ReLU())
nn.init.constant_(model[2].bias, 0.5)
optimizer = torch.optim.SGD(model.parameters(), 0.2)
for index in range(500):
    pixels, coverage = read_shard(index)
    loss = F.mse_loss(model(to_tensor(pixels)), torch.from_numpy(coverage).float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
