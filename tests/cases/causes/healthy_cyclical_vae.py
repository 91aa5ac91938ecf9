"""Train a variational autoencoder of gaits with a cyclical weight on its prior."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
STYLES = torch.randn(2, 14)
encoder, decoder = nn.Linear(14, 8), nn.Linear(4, 14)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 2e-2)
for step in range(1000):
    gait = torch.randn(64, 2) @ STYLES + 0.03 * torch.randn(64, 14)
    mean, log_variance = encoder(gait).chunk(2, 1)
    code = mean + (0.5 * log_variance).exp() * torch.randn_like(mean)
    divergence = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean()
    weight = min(1.0, step % 250 / 125)
    loss = (decoder(code) - gait).square().sum(1).mean() + weight * divergence
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
assert F.mse_loss(decoder(mean), gait) < 0.03 * gait.var()
