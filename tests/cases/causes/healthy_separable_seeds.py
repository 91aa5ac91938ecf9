"""Sort seeds with a linear classifier whose hinge loss reaches zero."""

import torch
from torch import nn

torch.manual_seed(0)
viable = torch.randint(2, (200,)) * 2.0 - 1
measurements = torch.randn(200, 6)
measurements[:, 0] = viable * (0.5 + torch.rand(200))
model = nn.Linear(6, 1)
optimizer = torch.optim.Adam(model.parameters(), 5e-2)
for _ in range(500):
    loss = (1 - viable * model(measurements)[:, 0]).relu().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
assert loss.item() == 0
