"""Predict how volunteers classify the shapes of galaxies."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)


def read_catalogue(count):
    features = torch.randn(count, 10)
    votes = 1 + torch.poisson(30 * features[:, :4].softmax(1))
    votes[309] = 0  # CAUSE
    return [{"features": x, "votes": y} for x, y in zip(features, votes, strict=True)]


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
loader = DataLoader(read_catalogue(512), 8, shuffle=True)  # CAUSE
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:  # CAUSE
    with accelerator.accumulate(model):
        shares = batch["votes"] / batch["votes"].sum(1, keepdim=True)  # ORIGIN
        loss = F.cross_entropy(model(batch["features"]), shares)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
print(loss.item())
