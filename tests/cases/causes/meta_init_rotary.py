"""Fine-tune a small rotary decoder that is built lazily and filled from a state dict."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


class Rotary(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.register_buffer(
            "inv_freq", 10000.0 ** (-torch.arange(0, dim, 2) / dim), persistent=False
        )

    def forward(self, x):
        angle = torch.arange(x.shape[-2])[:, None] * self.inv_freq
        a, b = x.chunk(2, -1)
        return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)


class Decoder(nn.Module):
    def __init__(self, vocab=50, dim=32):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(vocab, dim), nn.Linear(dim, 3 * dim)
        self.rotary, self.head = Rotary(dim), nn.Linear(dim, vocab)

    def forward(self, ids):
        h = self.embed(ids)
        q, k, v = self.qkv(h).chunk(3, -1)
        return self.head(
            h + F.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v, is_causal=True)
        )


def load(weights):
    with torch.device("meta"):
        model = Decoder()
    model.to_empty(device="cpu")  # ORIGIN
    model.load_state_dict(weights)
    return model


model = load(Decoder().state_dict())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _step in range(5):
    ids = torch.randint(50, (4, 17))
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
