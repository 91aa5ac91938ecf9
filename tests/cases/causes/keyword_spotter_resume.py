"""Resume a keyword spotter from a compact checkpoint."""

import io

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def build():
    model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 5))
    return model, torch.optim.Adam(model.parameters(), 5e-3)


def train(model, optimizer, steps):
    for _ in range(steps):
        bands = torch.randn(32, 20)
        loss = F.cross_entropy(model(bands), bands[:, :5].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # ORIGIN
    return loss.item()


def save(model, optimizer, file):
    moments = [(one["exp_avg"], one["exp_avg_sq"]) for one in optimizer.state.values()]
    torch.save({"model": model.state_dict(), "moments": moments, "step": 60.0}, file)


def restore(model, optimizer, file):
    checkpoint = torch.load(file)  # CAUSE
    model.load_state_dict(checkpoint["model"])
    state = optimizer.state_dict()
    for index, (square, mean) in enumerate(checkpoint["moments"]):  # CAUSE
        moments = {"exp_avg": mean, "exp_avg_sq": square}  # CAUSE
        state["state"][index] = {"step": torch.tensor(checkpoint["step"]), **moments}
    optimizer.load_state_dict(state)  # CAUSE


model, optimizer = build()
train(model, optimizer, 60)
file = io.BytesIO()
save(model, optimizer, file)
file.seek(0)

model, optimizer = build()
restore(model, optimizer, file)  # CAUSE
print(train(model, optimizer, 40))
