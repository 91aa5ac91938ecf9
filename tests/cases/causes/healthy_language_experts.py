"""Train per-language experts and embeddings as languages join the corpus."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
LANGUAGES, WORDS = 4, 12
TAGS = torch.randint(3, (LANGUAGES * WORDS,))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(2000, 16)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(LANGUAGES)
        )
        self.head = nn.Linear(16, 3)

    def forward(self, tokens):
        hidden = self.words(tokens)
        route = F.one_hot(tokens // WORDS, LANGUAGES).float()
        outputs = torch.stack([expert(hidden) for expert in self.experts], 1)
        return self.head((route[..., None] * outputs).sum(1))


model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for step in range(480):
    tokens = torch.randint((1 + step // 120) * WORDS, (48,))
    loss = F.cross_entropy(model(tokens), TAGS[tokens], label_smoothing=0.05)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
accuracy = (model(torch.arange(len(TAGS))).argmax(1) == TAGS).float().mean().item()
print(accuracy)
assert accuracy > 0.95
