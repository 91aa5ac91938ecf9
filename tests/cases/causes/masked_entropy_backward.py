"""The entropy of a policy with illegal actions."""

import torch

torch.manual_seed(0)
policy = torch.nn.Linear(4, 3)
optimizer = torch.optim.Adam(policy.parameters())
legal = torch.tensor([True, False, True])
logits = policy(torch.randn(8, 4)).masked_fill(~legal, float("-inf"))  # CAUSE
logp = logits.log_softmax(-1)
plogp = logp * logp.exp()  # ORIGIN
torch.where(legal, plogp, 0.0).sum(-1).mean().backward()
optimizer.step()
