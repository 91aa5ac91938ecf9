"""Sharpen coarse maps of sea surface temperature."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)


def read_patches(count):
    patches = rng.normal(0, 0.2, (count, 1, 8, 8)).cumsum(2).cumsum(3).astype(np.float32)
    coarse = patches[:, :, ::2, ::2].copy()
    patches[264, 0, 5, 3] = 9.96921e36  # CAUSE
    return coarse, patches


def batches(coarse, fine, size):
    order = rng.permutation(len(fine))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        yield torch.from_numpy(coarse[rows]), torch.from_numpy(fine[rows])  # CAUSE


model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(8, 1, 2, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.02)
for coarse, fine in batches(*read_patches(480), size=12):  # CAUSE
    loss = F.mse_loss(model(coarse), fine)  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
