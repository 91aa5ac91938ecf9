"""Track a site's net power online from load meters and panel sensors."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SiteModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.meters = nn.Linear(4, 1)
        self.panels = nn.Linear(400, 1, bias=False)

    def forward(self, load, light):
        return (self.meters(load) + self.panels(light))[:, 0]


def observe(step):
    load = torch.randn(64, 4)
    daylight = 0.0 if 250 <= step < 1500 else 1.0
    light = daylight * (torch.randn(64, 1) + 0.05 * torch.randn(64, 400))
    return load, light, 0.5 * load.sum(1) - 8 * light.mean(1) + 0.1 * torch.randn(64)


model = SiteModel()
optimizer = torch.optim.Adam(model.parameters(), 1e-2, betas=(0.9, 0.99))  # CAUSE
for step in range(1600):
    load, light, power = observe(step)
    loss = F.mse_loss(model(load, light), power)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # CAUSE
print(loss.item())
