"""Recognise knitting stitches, cutting the learning rate every twelve epochs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
swatches = torch.randn(1600, 16)
stitches = (swatches @ torch.randn(16, 6)).argmax(1)
loader = DataLoader(TensorDataset(swatches, stitches), 32, shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 6))
optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 12, gamma=0.1)
for _ in range(10):
    for swatch, stitch in loader:
        loss = F.cross_entropy(model(swatch), stitch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
print(loss.item())
