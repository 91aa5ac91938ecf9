"""Identify a crane's sway in a main phase and a refinement phase."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
DYNAMICS = torch.tensor([[0.95, 0.2, 0.0], [-0.3, 0.9, 0.1], [0.0, 0.1, 0.8]])
model = nn.Linear(3, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.6)


def next_state_loss():
    state = torch.randn(32, 3)
    return F.mse_loss(model(state), state @ DYNAMICS.T + 0.05 * torch.randn(32, 3))


for _ in range(200):
    loss = next_state_loss()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
for _ in range(400):
    loss = next_state_loss()
    loss.backward()
    optimizer.step()
print(loss.item())
