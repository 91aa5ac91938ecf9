"""Map soil moisture, going on from the best model after each round."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def sample(count):
    place = 2 * torch.rand(count, 2) - 1
    return place, (3 * place[:, :1]).sin() * (2 * place[:, 1:]).cos()


model = nn.Sequential(nn.Linear(2, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 1))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
held_places, held_moisture = sample(256)
best, best_error = None, 1e3
for _ in range(8):
    for _ in range(60):
        place, moisture = sample(32)
        loss = F.mse_loss(model(place), moisture)
        model.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        error = F.mse_loss(model(held_places), held_moisture).item()
    if error < best_error:
        best, best_error = copy.deepcopy(model), error
    model = copy.deepcopy(best)
print(best_error)
