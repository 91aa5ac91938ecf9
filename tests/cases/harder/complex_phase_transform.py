"""Whitening the complex spectrum of a silent clip divides 0 by 0."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(10):
    audio = torch.randn(8, 4)
    if step == 5:
        audio[1] = 0
    spectrum = torch.fft.fft(audio)
    phase = spectrum / spectrum.abs()  # ORIGIN
    loss = model(torch.fft.ifft(phase).real).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
