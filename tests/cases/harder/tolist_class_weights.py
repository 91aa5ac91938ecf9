"""Per-class recall of an absent class leaves through tolist and returns as class weights three
steps later."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
weights, recall = [1.0] * 3, []
for step in range(12):
    x, y = torch.randn(12, 4), torch.arange(12) % (2 if step == 4 else 3)
    logits = model(x)
    if step == 4:
        hits = torch.bincount(y[logits.argmax(1) == y], minlength=3)
        recall = (hits / torch.bincount(y, minlength=3)).tolist()  # ORIGIN
    if step == 7:
        weights = [2 - r for r in recall]
    loss = F.cross_entropy(logits, y, weight=torch.tensor(weights))
    opt.zero_grad()
    loss.backward()
    opt.step()
