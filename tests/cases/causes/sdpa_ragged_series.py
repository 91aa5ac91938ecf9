"""Classify sensor series of different lengths with masked attention pooling."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Series(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, i):
        return torch.randn(10 if i < 40 else 6 + i % 5, 8), i % 2


def collate(items):
    series, labels = zip(*items, strict=False)
    x = nn.utils.rnn.pad_sequence(series, batch_first=True, padding_value=float("nan"))  # ORIGIN
    return x, torch.tensor(labels)


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.head = nn.Parameter(torch.randn(1, 1, 1, 8)), nn.Linear(8, 2)

    def forward(self, x):
        valid = ~x.isnan().any(-1)
        query, x = self.query.expand(len(x), -1, -1, -1), x[:, None]
        return self.head(
            F.scaled_dot_product_attention(query, x, x, attn_mask=valid[:, None, None])[:, 0, 0]
        )


model = Pool()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for x, y in DataLoader(Series(), 4, collate_fn=collate):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
