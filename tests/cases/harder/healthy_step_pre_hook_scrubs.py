"""An optimizer pre-hook scrubs NaN gradients before they are applied."""

import torch
from torch import nn

torch.manual_seed(0)


def scrub(optimizer, args, kwargs):
    for p in optimizer.param_groups[0]["params"]:
        p.grad.nan_to_num_(0.0, 0.0, 0.0)


model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
opt.register_step_pre_hook(scrub)
for step in range(12):
    loss = (model(torch.randn(8, 4)) * (step != 4)).square().sum().sqrt()
    opt.zero_grad()
    loss.backward()
    opt.step()
