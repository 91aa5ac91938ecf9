"""Train a latent head on top of a frozen half-precision video encoder."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class ChannelNorm(nn.Module):
    def forward(self, x):
        return F.normalize(x, dim=-1) * x.shape[-1] ** 0.5  # ORIGIN


def clips(step):
    frames = torch.rand(4, 8, 12)
    if step >= 15:
        frames[2, 6:] = 0  # a short clip
    return frames


encoder = (
    nn.Sequential(nn.Linear(12, 16, bias=False), ChannelNorm(), nn.SiLU(), nn.Linear(16, 8))
    .half()
    .requires_grad_(False)
)
head = nn.Linear(8, 12)
optimizer = torch.optim.AdamW(head.parameters(), 1e-3)
for step in range(20):
    frames = clips(step)
    loss = F.mse_loss(head(encoder(frames.half()).float()), frames)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
