"""Adapt a leaf classifier by thawing one layer at a time."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
SPECIES = torch.randn(8, 20)
layers = [nn.Linear(20, 12), nn.Linear(12, 6), nn.Linear(6, 8)]
model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
optimizer = torch.optim.Adam([{"params": layer.parameters(), "lr": 0.0} for layer in layers])
layers[0].requires_grad_(False)
for depth in (2, 1, 0):
    layers[depth].requires_grad_(True)
    optimizer.param_groups[depth]["lr"] = 1e-2
    for _ in range(200):
        species = torch.randint(8, (48,))
        logits = model(SPECIES[species] + 0.7 * torch.randn(48, 20))
        loss = F.cross_entropy(logits, species)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
assert (logits.argmax(1) == species).float().mean() > 0.95
