"""Fit blood concentration curves with a learned assay variance."""

import torch
from torch import nn

torch.manual_seed(0)


class Clearance(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Linear(3, 1)
        self.assay_variance = nn.Parameter(torch.tensor(0.5))  # CAUSE

    def forward(self, patient, hours, measured):
        expected = (-self.rate(patient).sigmoid() * hours).exp()
        spread = self.assay_variance.sqrt()  # ORIGIN
        return 0.5 * ((measured - expected) / spread).square().mean() + spread.log()


model = Clearance()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
hours = torch.linspace(0.5, 6, 8)
for _ in range(250):
    patient = torch.randn(24, 3)
    measured = (-(0.5 * patient[:, :1]).sigmoid() * hours).exp() + 0.01 * torch.randn(24, 8)
    loss = model(patient, hours, measured)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # CAUSE
print(loss.item())
