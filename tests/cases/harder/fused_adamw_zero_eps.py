"""A newly unfrozen embedding has rows with no gradient, and fused AdamW with eps=0 divides 0
by 0."""

import torch
from torch import nn

torch.manual_seed(0)
emb, head = nn.Embedding(20, 4).requires_grad_(False), nn.Linear(4, 1)
opt = torch.optim.AdamW([*emb.parameters(), *head.parameters()], eps=0.0, fused=True)
for step in range(10):
    emb.requires_grad_(step >= 5)
    loss = head(emb(torch.randint(10, (8,)))).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()  # ORIGIN
