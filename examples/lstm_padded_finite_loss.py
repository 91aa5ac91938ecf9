"""A recurrent actor-critic trained on episodes zero-padded to a fixed length."""

import torch
from torch import nn
from torch.distributions import Categorical

BATCH, MAX_LEN, FEATURES = 20, 10, 23


class RecurrentPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(FEATURES, 16), nn.GELU())
        self.memory = nn.LSTM(16, 16, batch_first=True)
        self.action_head = nn.Linear(16, 6)
        self.value_head = nn.Linear(16, 1)

    def forward(self, observations):
        hidden, _ = self.memory(self.encoder(observations))
        return self.action_head(hidden), self.value_head(hidden).squeeze(-1)


torch.manual_seed(0)
policy = RecurrentPolicy()
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)

for update in range(100):
    lengths = torch.randint(3, MAX_LEN + 1, (BATCH, 1))
    mask = (torch.arange(MAX_LEN) < lengths).float()
    observations = torch.rand(BATCH, MAX_LEN, FEATURES) * mask.unsqueeze(-1)

    logits, values = policy(observations)
    dist = Categorical(logits=logits)
    actions = dist.sample()
    returns = (actions == 0).float()
    errors = (returns - values) * mask

    policy_loss = -(dist.log_prob(actions) * errors.detach()).sum() / mask.sum()
    mse_per_step = errors.square().sum(0) / mask.sum(0).clamp(min=1)
    value_loss = mse_per_step.sqrt().mean()

    optimizer.zero_grad()
    (policy_loss + 0.5 * value_loss).backward()
    nn.utils.clip_grad_norm_(policy.parameters(), 10.0)
    optimizer.step()
    print(f"update {update:2d}  policy {policy_loss:+.4f}  value {value_loss:.4f}")
