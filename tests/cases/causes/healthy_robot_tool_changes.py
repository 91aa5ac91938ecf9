"""Learn an arm's dynamics for three tools in turn, each with its own head."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
TOOLS = torch.randn(3, 5, 2) * torch.tensor([0.3, 1.0, 3.0])[:, None, None]
trunk = nn.Linear(5, 16)
heads = nn.ModuleList(nn.Linear(16, 2) for _ in TOOLS)
optimizer = torch.optim.Adam([*trunk.parameters(), *heads.parameters()], 1e-2)
errors = []
for tool, head in zip(TOOLS, heads, strict=True):
    for _ in range(250):
        joints = torch.randn(32, 5)
        loss = F.mse_loss(head(trunk(joints)), joints @ tool + 0.05 * torch.randn(32, 2))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    errors.append(loss.item())
assert max(errors) < 0.01
