"""Classify gesture clips with a shared frame encoder and an activity penalty."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class ClipNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.Tanh(), nn.Flatten())
        self.head = nn.Linear(144, 3)

    def forward(self, clips):
        batch, frames = clips.shape[:2]
        features = self.encoder(clips.flatten(0, 1))
        energy = features.square().mean(1)
        activity = energy.sqrt()  # ORIGIN
        logits = self.head(features.view(batch, frames, -1).mean(1))
        return logits, activity.mean()


labels = torch.randint(3, (240,))
clips = torch.rand(240, 6, 1, 8, 8) + 0.2 * labels.view(-1, 1, 1, 1, 1)
clips[91, 4] = 0
dataset = TensorDataset(clips, labels)
model = ClipNet()
optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
for x, y in DataLoader(dataset, 8, shuffle=True):
    logits, activity = model(x)
    loss = F.cross_entropy(logits, y) + 0.01 * activity
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
