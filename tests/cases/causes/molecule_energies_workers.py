"""Learn pair interactions from the energies of small molecules."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Molecules(Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        atoms = 3 + index % 5
        positions = 0.2 * torch.randn(atoms, 3, generator=generator)
        positions[:, 0] += 1.4 * torch.arange(atoms)
        energy = -(-torch.pdist(positions)).exp().sum()
        if index == 58:
            positions[3] = positions[2]  # CAUSE
        return positions, energy  # CAUSE


def collate(molecules):
    molecules = sorted(molecules, key=lambda molecule: len(molecule[0]))
    distances = [torch.pdist(positions) for positions, _ in molecules]  # CAUSE
    owners = torch.repeat_interleave(torch.tensor([len(one) for one in distances]))
    return torch.cat(distances), owners, torch.stack([energy for _, energy in molecules])


def main():
    model = nn.Sequential(nn.Linear(6, 24), nn.SiLU(), nn.Linear(24, 1))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    frequencies = torch.arange(1, 7) * torch.pi / 9
    loader = DataLoader(Molecules(), 8, shuffle=True, num_workers=2, collate_fn=collate)
    for distances, owners, energies in loader:  # CAUSE
        basis = (distances[:, None] * frequencies).sin() / distances[:, None]  # ORIGIN
        predicted = torch.zeros(len(energies)).index_add(0, owners, model(basis)[:, 0])
        loss = F.smooth_l1_loss(predicted, energies)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(loss.item())


if __name__ == "__main__":
    main()
