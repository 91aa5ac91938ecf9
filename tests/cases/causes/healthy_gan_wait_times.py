"""Imitate skewed waiting times with a non-saturating GAN and a gradient penalty."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def network(inputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))


def waits(count):
    return 3 + (0.5 * torch.randn(count, 1)).exp()


generator, judge = network(3), network(1)
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.0, 0.99))
judge_optimizer = torch.optim.Adam(judge.parameters(), 1e-2, betas=(0.0, 0.99))
for _ in range(700):
    real, fake = waits(96).requires_grad_(), generator(torch.randn(96, 3))
    score = judge(real - 4)
    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
    judge_loss = F.softplus(-score).mean() + F.softplus(judge(fake.detach() - 4)).mean()
    judge_optimizer.zero_grad()
    (judge_loss + 0.1 * slope.square().mean()).backward()
    judge_optimizer.step()
    generator_optimizer.zero_grad()
    F.softplus(-judge(fake - 4)).mean().backward()
    generator_optimizer.step()
with torch.no_grad():
    gap = generator(torch.randn(2000, 3)).sort(0).values - waits(2000).sort(0).values
assert gap.abs().mean() < 0.25
