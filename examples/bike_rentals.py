"""Poisson regression on a table in which one missing temperature was written as -9999."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Days(Dataset):
    def __init__(self, count):
        self.celsius = 15 + 8 * torch.randn(count)
        self.rentals = torch.poisson((3 - 0.03 * (self.celsius - 20).abs()).exp())
        self.celsius[1711] = -9999

    def __len__(self):
        return len(self.rentals)

    def __getitem__(self, day):
        return self.celsius[day], self.rentals[day]


torch.manual_seed(0)
model = nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for celsius, rentals in DataLoader(Days(2000), batch_size=16):
    features = torch.stack([celsius / 10, (celsius / 10) ** 2], dim=1)
    rate = model(features).squeeze(1).exp()
    loss = (rate - rentals * rate.log()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"last loss: {loss.item():.3f}")
