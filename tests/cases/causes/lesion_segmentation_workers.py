"""Segment lesions with a size-weighted overlap loss and two loader workers."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Scans(Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, i):
        generator = torch.Generator().manual_seed(i)
        top, left = torch.randint(10, (2,), generator=generator).tolist()
        top += 16 * (i == 149)
        mask = torch.zeros(1, 16, 16)
        mask[:, top : top + 5, left : left + 4] = 1
        return mask + 0.5 * torch.randn(1, 16, 16, generator=generator), mask


def overlap_loss(logits, mask):
    probability = logits.sigmoid()
    area = mask.sum((1, 2, 3))
    weight = 1 / area.square()  # ORIGIN
    shared = weight * (probability * mask).sum((1, 2, 3))
    total = weight * (probability + mask).sum((1, 2, 3))
    return 1 - 2 * shared.sum() / total.sum()


def main():
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for image, mask in DataLoader(Scans(), 8, shuffle=True, num_workers=2):
        loss = overlap_loss(model(image), mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(loss.item())


if __name__ == "__main__":
    main()
