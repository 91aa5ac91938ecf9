"""A straight-through quantiser divides by a zero range in its forward."""

import torch
from torch import nn

torch.manual_seed(0)


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale = x.abs().max() / 127
        return (x / scale).round() * scale  # ORIGIN

    @staticmethod
    def backward(ctx, grad):
        return grad


model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    h = model(torch.randn(8, 4)) + 1
    loss = Quantise.apply((h - (100 if step == 6 else 0)).relu()).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
