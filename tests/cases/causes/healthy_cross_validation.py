"""Cross-validate a small regressor over four folds."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
features = torch.randn(800, 6)
targets = 3 + features @ torch.randn(6, 1) + 0.1 * torch.randn(800, 1)


def fit(rows):
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _epoch in range(10):
        for batch in rows[torch.randperm(len(rows))].split(40):
            loss = F.mse_loss(model(features[batch]), targets[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model


folds, scores = torch.randperm(800).chunk(4), []
for k, held_out in enumerate(folds):
    model = fit(torch.cat(folds[:k] + folds[k + 1 :]))
    with torch.no_grad():
        scores.append(F.mse_loss(model(features[held_out]), targets[held_out]).item())
print(scores)
assert max(scores) < 0.2
