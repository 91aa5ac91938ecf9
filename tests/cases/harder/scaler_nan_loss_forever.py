"""A running normaliser turns NaN after scaler warm-up, and the user's loss check exits."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
running = torch.ones(())
for step in range(12):
    valid = torch.full((8,), float(step != 6))
    running = 0.9 * running + 0.1 * (valid * torch.rand(8)).sum() / valid.sum()  # ORIGIN
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(torch.randn(8, 4)).float().square().mean() * running
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    if step == 9 and not torch.isfinite(loss):
        sys.exit("loss is not finite")
