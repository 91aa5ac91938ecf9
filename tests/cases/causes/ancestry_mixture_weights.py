"""Learn population priors from genotype likelihoods as the marker panel grows."""

import torch
from torch import nn

torch.manual_seed(0)
FREQUENCIES = 0.2 + 0.6 * torch.rand(3, 240, dtype=torch.float64)


def genotype_likelihoods(population, markers):
    frequencies = FREQUENCIES[:, :markers]
    alleles = torch.bernoulli(frequencies[population]).bool()
    return torch.where(alleles[:, None], frequencies, 1 - frequencies).prod(2)


model = nn.Linear(3, 3)
optimizer = torch.optim.Adam(model.parameters(), 2e-2)
for step in range(90):
    population = torch.randint(3, (32,))
    location = torch.eye(3)[population] + 0.5 * torch.randn(32, 3)
    likelihoods = genotype_likelihoods(population, markers=(30, 60, 240)[step // 30])
    likelihoods = likelihoods.to(location.dtype)  # CAUSE
    evidence = (model(location).softmax(1) * likelihoods).sum(1)
    loss = -evidence.log().mean()  # ORIGIN
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
