"""Distil a half-precision diffusion teacher into a small student."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(9, 32), nn.SiLU(), nn.Linear(32, 8))
        alpha_bar = torch.linspace(0.03, 1.55, 200).cos() ** 2
        alpha_bar[-1] = 5e-9
        self.register_buffer("alpha_bar", alpha_bar)

    def sigma(self, t):
        alpha_bar = self.alpha_bar.float()[t]
        return ((1 - alpha_bar) / alpha_bar).sqrt()  # ORIGIN

    def forward(self, x):
        return self.net(x.half()).float()


teacher, student = Teacher().half().requires_grad_(False), nn.Linear(9, 8)  # CAUSE
optimizer = torch.optim.AdamW(student.parameters(), 1e-3)
for _step in range(120):
    sigma = teacher.sigma(torch.randint(200, (4, 1)))
    noisy = (torch.rand(4, 8) + sigma * torch.randn(4, 8)) / (sigma**2 + 1).sqrt()
    x = torch.cat([noisy, sigma.log() / 4], 1)
    loss = F.mse_loss(student(x), teacher(x))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
