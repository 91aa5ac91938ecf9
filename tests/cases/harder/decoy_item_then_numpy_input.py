"""A harmless NaN precision is logged at step 2; an unrelated NaN arrives from NumPy data at
step 7."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
data = np.random.default_rng(0).normal(size=(10, 8, 4)).astype("float32")
data[7, 2, 1] = np.nan
for step in range(10):
    x = torch.tensor(data[step])  # ORIGIN
    out = model(x)
    if step == 2:
        predicted = out > 50
        print("precision", ((predicted & (x[:, :1] > 0)).sum() / predicted.sum()).item())
    loss = out.square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
