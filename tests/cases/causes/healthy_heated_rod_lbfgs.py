"""Solve for the temperature of a heated rod with Adam and then L-BFGS."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))
x = torch.linspace(0, 1, 48)[:, None].requires_grad_()


def closure():
    model.zero_grad()
    temperature = model(x)
    (slope,) = torch.autograd.grad(temperature.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    residual = curvature + torch.pi**2 * (torch.pi * x).sin()
    loss = residual.square().mean() + 100 * temperature[[0, -1]].square().sum()
    loss.backward(inputs=list(model.parameters()))
    return loss


adam = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(150):
    adam.step(closure)
lbfgs = torch.optim.LBFGS(model.parameters(), history_size=20, line_search_fn="strong_wolfe")
for _ in range(40):
    lbfgs.step(closure)
assert (model(x) - (torch.pi * x).sin()).abs().max() < 0.01
