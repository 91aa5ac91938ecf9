"""Predict advert clicks, adding the advert embeddings after a warm-up."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
APPEAL = torch.randn(200)
context_model, adverts = nn.Linear(6, 1), nn.Embedding(200, 1)
nn.init.zeros_(adverts.weight)
groups = [
    {"params": context_model.parameters()},
    {"params": adverts.parameters(), "lr": 0.3, "eps": 0.0},  # CAUSE
]
optimizer = torch.optim.Adagrad(groups, 0.1)  # CAUSE
for step in range(100):
    context, advert = torch.randn(64, 6), torch.randint(200, (64,))
    clicked = torch.bernoulli((context[:, 0] + APPEAL[advert]).sigmoid())
    logits = context_model(context)[:, 0]
    if step >= 25:
        logits = logits + adverts(advert)[:, 0]
    loss = F.binary_cross_entropy_with_logits(logits, clicked)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # ORIGIN  # CAUSE
print(loss.item())
