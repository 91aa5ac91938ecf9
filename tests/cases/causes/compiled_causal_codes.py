"""Train a compiled causal attention block with a soft code bottleneck."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class CodeModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.to_codes = nn.Linear(8, 16)
        self.decode = nn.Linear(16, 8)
        self.register_buffer("future", torch.ones(6, 6, dtype=torch.bool).triu(1))
        self.register_buffer("temperature", torch.tensor(1.0))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.transpose(1, 2) / 8**0.5
        scores = scores.masked_fill(self.future, float("-inf"))
        hidden = x + scores.softmax(-1) @ v
        logits = self.to_codes(hidden)
        sharpened = logits / self.temperature  # ORIGIN
        return self.decode(sharpened.softmax(-1))


model = CodeModel()
forward = torch.compile(model)
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
for _step in range(40):
    walk = 0.4 * torch.randn(8, 7, 8).cumsum(1)
    loss = F.mse_loss(forward(walk[:, :-1].contiguous()), walk[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    model.temperature.sub_(0.03).clamp_(min=0)  # CAUSE
print(loss.item())
