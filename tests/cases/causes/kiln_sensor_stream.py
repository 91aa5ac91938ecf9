"""Model a kiln's temperature online, guarding the optimizer against rough batches."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
RESPONSE = torch.randn(8, 1) / 3


class Guard:
    def __init__(self):
        self.typical = None

    def accepts(self, norm):
        if self.typical is not None and norm > 6 * self.typical:  # CAUSE
            return False
        self.typical = norm if self.typical is None else 0.9 * self.typical + 0.1 * norm
        return True


def read(step):
    sensors = torch.randn(64, 8)
    setpoint = 0.5 if step < 180 else 2.5
    return sensors, setpoint + sensors @ RESPONSE + 0.05 * torch.randn(64, 1)


model, guard = nn.Linear(8, 1), Guard()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step in range(500):
    sensors, temperature = read(step)
    loss = F.mse_loss(model(sensors), temperature)
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if guard.accepts(norm):  # CAUSE
        optimizer.step()
print(loss.item())
