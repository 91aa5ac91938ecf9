"""Forecast the volatility of grain prices from a stream of weekly windows."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

torch.manual_seed(0)


class Quotes(IterableDataset):
    def __iter__(self):
        for index in range(640):
            volatility = 0.01 + 0.04 * torch.rand(())
            prices = 210 * (volatility * torch.randn(13)).cumsum(0).exp()
            if index == 395:
                prices[-1] = 0  # CAUSE
            yield prices, volatility  # CAUSE


model = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 1))
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for prices, volatility in DataLoader(Quotes(), 16):  # CAUSE
    ratios = prices[:, 1:] / prices[:, :-1]
    returns = 30 * ratios.log()  # ORIGIN
    loss = F.mse_loss(model(returns.abs())[:, 0], 30 * volatility)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
