"""Train a spectrogram autoencoder on short voice segments."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


def decode(i):
    wave = np.random.default_rng(i).normal(0, 0.1, 1024).astype(np.float32)
    if i == 133:
        wave[-2:] = np.frombuffer(b"LISTinfo", np.float32)
    return wave


class Segments(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, i):
        return torch.from_numpy(decode(i))  # CAUSE


def log_spectrogram(wave):
    spectrum = torch.view_as_real(
        torch.stft(wave, 128, window=torch.hann_window(128), return_complex=True)
    )
    magnitude = (spectrum.pow(2).sum(-1) + 1e-9).sqrt()  # ORIGIN
    return magnitude.clamp(min=1e-5).log().mT


model = nn.Sequential(nn.Linear(65, 16), nn.GELU(), nn.Linear(16, 65))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for wave in DataLoader(Segments(), 4):
    features = log_spectrogram(wave)
    loss = F.l1_loss(model(features), features)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
