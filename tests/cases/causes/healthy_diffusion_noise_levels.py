"""Train a denoiser of chord voicings, drawing one noise level for each batch."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
CHORDS = torch.randn(2, 12)
LEVELS = torch.logspace(-2, 1, 7)
model = nn.ModuleList(nn.Linear(12, 12, bias=False) for _ in LEVELS)
optimizer = torch.optim.Adam(model.parameters(), 2e-2)


def denoising_loss(level, count):
    clean = torch.randn(count, 2) @ CHORDS
    noisy = clean + LEVELS[level] * torch.randn_like(clean)
    return F.mse_loss(model[level](noisy / (1 + LEVELS[level] ** 2).sqrt()), clean)


for _ in range(1400):
    loss = denoising_loss(int(torch.randint(7, ())), 64)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
assert denoising_loss(0, 512) < 1e-3
assert denoising_loss(4, 512) < 0.25
