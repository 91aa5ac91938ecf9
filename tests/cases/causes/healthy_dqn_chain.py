"""Solve a chain task with a Q-network, replay and periodic target updates."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
STATES = 6
CODES = torch.eye(STATES)


def collect(count):
    state, action = torch.randint(STATES - 1, (count,)), torch.randint(2, (count,))
    following = (state + 2 * action - 1).clamp(min=0)
    done = (following == STATES - 1).float()
    return state, action, done + 0.02 * torch.randn(count), following, done


replay = collect(2000)
online = nn.Sequential(nn.Linear(STATES, 32), nn.ReLU(), nn.Linear(32, 2))
target = copy.deepcopy(online).requires_grad_(False)
optimizer = torch.optim.Adam(online.parameters(), 3e-3)
for step in range(800):
    rows = torch.randint(2000, (32,))
    state, action, reward, following, done = (column[rows] for column in replay)
    backup = reward + 0.9 * (1 - done) * target(CODES[following]).amax(1)
    value = online(CODES[state]).gather(1, action[:, None])[:, 0]
    loss = F.smooth_l1_loss(value, backup)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 80 == 79:
        target.load_state_dict(online.state_dict())
print(loss.item())
assert online(CODES[:-1]).argmax(1).all()
