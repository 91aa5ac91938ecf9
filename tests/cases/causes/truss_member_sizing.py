"""Learn the stiffness of a chain of struts from load tests."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
INCIDENCE = torch.eye(5) - torch.diag(torch.ones(4), -1)
MEASURED = torch.tensor([2.0, 1.5, 3.0, 1.0, 2.5])


def fitted_struts(test):
    fitted = torch.ones(5)
    if test >= 45:
        fitted[4] = 0  # CAUSE
    return fitted


def displacements(stiffness, loads):
    matrix = INCIDENCE.T @ torch.diag(stiffness) @ INCIDENCE  # CAUSE
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)  # CAUSE
    return torch.linalg.lu_solve(factors, pivots, loads)  # ORIGIN


log_stiffness = nn.Parameter(torch.zeros(5))
optimizer = torch.optim.Adam([log_stiffness], 3e-2)
for test in range(70):
    fitted = fitted_struts(test)
    loads = torch.randn(5, 6) * fitted[:, None]
    observed = torch.linalg.solve(INCIDENCE.T @ torch.diag(MEASURED) @ INCIDENCE, loads)
    predicted = displacements(log_stiffness.exp() * fitted, loads)
    loss = F.mse_loss(predicted * fitted[:, None], observed * fitted[:, None])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
