"""A float64 product of importance ratios is finite until it is cast to float32."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    ratios = torch.full((8, 50), 9.0 if step == 7 else 1.0, dtype=torch.float64)
    products = ratios.cumprod(1)[:, -1:]
    weights = products.float()  # ORIGIN
    loss = (weights * model(torch.randn(8, 4)).square()).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
