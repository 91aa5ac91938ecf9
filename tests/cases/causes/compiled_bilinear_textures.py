"""Classify textures with a compiled bilinear-pooling head."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def bilinear_pool(features):
    gram = features.transpose(1, 2) @ features / features.shape[1]
    flat = gram.flatten(1)
    magnitude = flat.abs()
    root = magnitude.sqrt()  # ORIGIN
    return flat.sign() * root


class TextureNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch = nn.Linear(12, 8)
        self.head = nn.Linear(64, 5)

    def forward(self, patches):
        features = F.relu(self.patch(patches))
        pooled = bilinear_pool(features)
        return self.head(pooled)


model = torch.compile(TextureNet())
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
for _step in range(20):
    labels = torch.randint(5, (16,))
    patches = torch.randn(16, 4, 12) + F.one_hot(labels, 12)[:, None]
    loss = F.cross_entropy(model(patches), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
