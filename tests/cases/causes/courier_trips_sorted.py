"""Tell walking, cycling and driving apart from location traces."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(0)


def make_trip(index):
    mode, fixes = index % 3, 6 + index % 11
    seconds = 1 + torch.rand(fixes)
    metres = torch.randn(fixes, 2) * (1 + 3 * mode) * seconds[:, None]
    if index == 173:
        seconds[4] = 0  # CAUSE
    return metres, seconds, mode


def collate(trips):
    trips.sort(key=lambda trip: -len(trip[1]))
    metres, seconds, modes = zip(*trips, strict=True)
    return (
        pad_sequence(metres, batch_first=True),
        pad_sequence(seconds, batch_first=True, padding_value=1.0),  # CAUSE
        [len(one) for one in seconds],
        torch.tensor(modes),
    )


encoder, head = nn.GRU(2, 16, batch_first=True), nn.Linear(16, 3)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 1e-2)
loader = DataLoader([make_trip(i) for i in range(300)], 10, shuffle=True, collate_fn=collate)
for metres, seconds, lengths, modes in loader:  # CAUSE
    velocity = metres / seconds[..., None]  # ORIGIN
    _, state = encoder(pack_padded_sequence(velocity / 5, lengths, batch_first=True))
    loss = F.cross_entropy(head(state[0]), modes)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
