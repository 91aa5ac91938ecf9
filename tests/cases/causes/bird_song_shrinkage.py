"""Learn sparse codes of bird song with a rising shrinkage threshold."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
SYLLABLES = F.normalize(torch.randn(10, 20))
encoder, decoder = nn.Linear(20, 32), nn.Linear(32, 20, bias=False)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 5e-3)
THRESHOLDS = {0: 0.01, 75: 0.02, 150: 3.0}
for step in range(400):
    threshold = THRESHOLDS[max(start for start in THRESHOLDS if start <= step)]
    song = (torch.rand(48, 10) < 0.2).float() @ SYLLABLES + 0.02 * torch.randn(48, 20)
    codes = F.softshrink(encoder(song).tanh(), threshold)
    loss = F.mse_loss(decoder(codes), song)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
