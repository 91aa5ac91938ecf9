"""Grade tissue tiles from their optical density."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def scan(slide):
    grade = torch.randint(3, (8,))
    exposure = 1.5 if slide >= 25 else 1.0
    light = 120 + 100 * torch.rand(8, 3, 8, 8) - 30 * grade[:, None, None, None]
    return (light * exposure).clamp(0, 255).to(torch.uint8), grade


def transmittance(tiles):
    levels = tiles + 1  # CAUSE
    return levels.float() / 256


class Grader(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.head = nn.Linear(8, 3)

    def forward(self, light):
        density = -torch.log10(light)  # ORIGIN
        return self.head(F.silu(self.conv(density)).mean((2, 3)))


model = Grader()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for slide in range(40):
    tiles, grade = scan(slide)
    loss = F.cross_entropy(model(transmittance(tiles).flip(-1)), grade)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
