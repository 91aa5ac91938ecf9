"""Train a compiled bfloat16 point-cloud block with a global pooling branch."""

import torch
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(dim, dim) / 2) for _ in range(3))

    def forward(self, x):
        features = x @ self.a
        features = features + features @ self.b
        pooled = features.amax(1, keepdim=True)  # ORIGIN
        return features + pooled.expand_as(features) @ self.c


model = torch.compile(Block(2).bfloat16())
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for _step in range(5):
    loss = model(torch.randn(1, 10, 2).bfloat16()).float().square().mean()  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
