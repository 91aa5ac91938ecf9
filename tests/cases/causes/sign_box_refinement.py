"""Refine road-sign boxes, holding out a fifth of the annotations."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)


def annotations(count):
    corner = 0.5 * torch.rand(count, 2)
    boxes = torch.cat([corner, corner + 0.1 + 0.3 * torch.rand(count, 2)], 1)
    boxes[342, 2] = boxes[342, 0]
    proposals = boxes + 0.03 * torch.randn(count, 4)
    return TensorDataset(proposals, boxes)


def box_loss(predicted, boxes):
    size = boxes[:, 2:] - boxes[:, :2]
    offset = (predicted - boxes).abs()
    relative = offset / size.repeat(1, 2)  # ORIGIN
    return relative.mean()


dataset = annotations(500)
train, held_out = random_split(dataset, [400, 100], generator=torch.Generator().manual_seed(1))
model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for epoch in range(2):
    for proposals, boxes in DataLoader(train, 20, shuffle=True):
        loss = box_loss(proposals + 0.1 * model(proposals), boxes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        proposals, boxes = held_out[:]
        print(epoch, box_loss(proposals + 0.1 * model(proposals), boxes).item())
