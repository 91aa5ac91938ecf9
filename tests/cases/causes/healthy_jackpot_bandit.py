"""Choose among offers by policy gradient, when the best one pays rarely but richly."""

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
CHANCE = torch.tensor([0.9, 0.5, 0.02, 0.2])
PAYOUT = torch.tensor([1.0, 1.0, 400.0, 3.0])
preferences = nn.Parameter(torch.zeros(4))
optimizer = torch.optim.Adam([preferences], 3e-2)
for _ in range(900):
    policy = Categorical(logits=preferences)
    offer = policy.sample((16,))
    reward = PAYOUT[offer] * torch.bernoulli(CHANCE[offer])
    loss = -((reward - reward.mean()) * policy.log_prob(offer)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
assert preferences.softmax(0)[2] > 0.9
