"""Fit Weibull lifetimes to the pumps of two service regions."""

import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

torch.manual_seed(0)


def read_pumps(count):
    duty = torch.randn(count, 4)
    years = (1 + 0.4 * duty[:, 0]).exp() * torch.empty(count).exponential_().sqrt()
    years[437] = -1  # CAUSE
    return TensorDataset(duty, years)  # CAUSE


def weibull_loss(output, years):
    log_scale, log_shape = output.unbind(1)
    log_years = years.log()  # ORIGIN
    z = log_shape.tanh().exp() * (log_years - log_scale)
    return (z.exp() - z - log_shape.tanh()).mean()


pumps = read_pumps(900)
north, south = Subset(pumps, range(0, 900, 3)), Subset(pumps, range(2, 900, 3))
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for duty, years in DataLoader(ConcatDataset([north, south]), 12, shuffle=True):  # CAUSE
    loss = weibull_loss(model(duty), years)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
