"""Train a handwriting recogniser on lines of different lengths."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(0)
GLYPHS = torch.randn(12, 8)


def make_line(letters):
    text = torch.randint(1, 12, (letters,))
    strokes = GLYPHS[text].repeat_interleave(4, 0)
    return strokes + 0.2 * torch.randn_like(strokes), text


def collate(lines):
    lines = sorted(lines, key=lambda line: len(line[0]), reverse=True)
    strokes, texts = zip(*lines, strict=False)
    frames = torch.tensor([len(s) for s in strokes])
    letters = torch.tensor([len(t) for t in texts])
    return (
        pad_sequence(strokes, batch_first=True),
        pad_sequence(texts, batch_first=True),
        frames,
        letters,
    )


dataset = [make_line(3 + i % 6) for i in range(200)]
dataset[122] = (dataset[122][0], torch.randint(1, 12, (30,)))
model = nn.Sequential(nn.Conv1d(8, 24, 3, padding=1), nn.ReLU(), nn.Conv1d(24, 12, 1))
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for strokes, texts, frames, letters in DataLoader(dataset, 8, shuffle=True, collate_fn=collate):
    log_probs = model(strokes.transpose(1, 2)).permute(2, 0, 1).log_softmax(-1)
    loss = F.ctc_loss(log_probs, texts, frames, letters)  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
