"""Fit the hyperparameters of an exact Gaussian process inside a search loop."""

import torch
from torch import nn

torch.manual_seed(0)


class GP(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_length, self.log_scale = (
            nn.Parameter(torch.tensor(-2.0)),
            nn.Parameter(torch.tensor(0.0)),
        )

    def forward(self, x, y):
        kernel = (
            self.log_scale.exp() * (-0.5 * ((x[:, None] - x) / self.log_length.exp()) ** 2).exp()
        )
        factor = torch.linalg.cholesky_ex(kernel + 1e-8 * torch.eye(len(x))).L  # CAUSE
        white = torch.linalg.solve_triangular(factor, y[:, None], upper=False)
        return 0.5 * white.square().sum() + factor.diagonal().log().sum()  # ORIGIN


gp, x = GP(), torch.linspace(0, 1, 5)
optimizer = torch.optim.Adam(gp.parameters(), 0.02)
for trial in range(10):
    for _ in range(10):
        loss = gp(x, (6 * x).sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    x = torch.cat([x, 0.26 + 0.3 * 0.5**trial * torch.randn(1)])
print(loss.item())
