"""A prefetch thread takes the log of a silent frame."""

import queue
import threading

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
batches = queue.Queue(2)
frames = torch.rand(10, 8, 4) + 0.1
frames[6, 0] = 0


def prefetch():
    for frame in frames:
        batches.put(frame.log())  # ORIGIN


threading.Thread(target=prefetch, daemon=True).start()
for _ in range(10):
    loss = model(batches.get()).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
