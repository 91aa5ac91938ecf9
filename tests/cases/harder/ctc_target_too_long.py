"""A transcript longer than its audio has no alignment, so the CTC loss is infinite."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 5)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    log_probs = model(torch.randn(8, 2, 4)).log_softmax(2)
    targets = torch.tensor([[1, 2, 3, 4], [2, 1, 4, 3]])
    frames = torch.tensor([8, 3 if step == 6 else 8])
    loss = F.ctc_loss(log_probs, targets, frames, torch.tensor([4, 4]))  # ORIGIN
    opt.zero_grad()
    loss.backward()
    opt.step()
