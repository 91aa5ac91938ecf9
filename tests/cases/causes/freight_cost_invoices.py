"""Estimate freight costs from invoices with a robust loss."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
TARIFF = torch.tensor([3.0, 1.0, -0.5, 0.8])
invoices = torch.randn(500, 16, 4)
costs = invoices @ TARIFF + 0.05 * torch.randn(500, 16)
invoices[40, 7, 0] = 4.2e23  # CAUSE
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), 2e-2)
for invoice, cost in zip(invoices, costs, strict=True):
    loss = F.l1_loss(model(invoice)[:, 0], cost)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # ORIGIN
print(loss.item())
