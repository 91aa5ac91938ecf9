"""Train a bfloat16 attention layer on left-padded prompts."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def build_mask(keep, dtype):
    lowest, n = torch.finfo(dtype).min, keep.shape[1]
    causal = torch.full((n, n), lowest, dtype=dtype).triu(1)  # CAUSE
    padding = (~keep).to(dtype) * lowest  # CAUSE
    return causal + padding[:, None, :] + padding[:, :, None]  # ORIGIN  # CAUSE


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(30, 16), nn.Linear(16, 48), nn.Linear(16, 30)

    def forward(self, ids):
        h = self.embed(ids)
        q, k, v = self.qkv(h).chunk(3, -1)
        scores = q @ k.mT / 4 + build_mask(ids != 0, h.dtype)
        return self.head(h + scores.softmax(-1) @ v)


model = Model().bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(20):
    ids = torch.randint(1, 30, (4, 11))
    if step >= 12:
        ids[1, :3] = 0
    loss = F.cross_entropy(
        model(ids[:, :-1]).float().flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
