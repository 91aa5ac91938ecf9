"""Fine-tune a released image and caption matcher."""

import io

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Linear(20, 16)
        self.text = nn.Linear(12, 16)
        self.logit_scale = nn.Parameter(torch.tensor(2.66))

    def forward(self, images, captions):
        similarity = F.normalize(self.image(images)) @ F.normalize(self.text(captions)).T
        scale = self.logit_scale.exp()  # ORIGIN
        return scale * similarity


def released_weights():
    weights = {key: value.tolist() for key, value in Matcher().state_dict().items()}
    weights["logit_scale"] = 100.0
    file = io.BytesIO()
    torch.save({key: torch.tensor(value) for key, value in weights.items()}, file)
    file.seek(0)
    return file


model = Matcher()
model.load_state_dict(torch.load(released_weights()))  # CAUSE
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _step in range(30):
    images = torch.randn(16, 20)
    logits = model(images, images[:, :12] + 0.1 * torch.randn(16, 12))
    loss = F.cross_entropy(logits, torch.arange(16))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
