"""Factorise a table of film ratings."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
BATCH = 256
ratings = torch.randn(40, 3) @ torch.randn(3, 30)
viewers, films = nn.Embedding(40, 4), nn.Embedding(30, 4)
parameters = [*viewers.parameters(), *films.parameters()]
optimizer = torch.optim.SGD(parameters, 0.1 * BATCH)  # CAUSE
warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=120)  # CAUSE
for _ in range(200):
    viewer, film = torch.randint(40, (BATCH,)), torch.randint(30, (BATCH,))
    predicted = (viewers(viewer) * films(film)).sum(1)
    loss = F.mse_loss(predicted, ratings[viewer, film])  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # CAUSE
    warmup.step()  # CAUSE
print(loss.item())
