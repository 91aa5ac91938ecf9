"""Classify the nodes of a graph with sparse attention over its edges."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
N = 60


class GraphAttention(nn.Module):
    def __init__(self, d_in, d_out):
        super().__init__()
        self.project, self.score = nn.Linear(d_in, d_out), nn.Linear(2 * d_out, 1)

    def forward(self, x, edges):
        h = self.project(x)
        weight = F.leaky_relu(
            self.score(torch.cat([h[edges[0]], h[edges[1]]], 1))[:, 0], 0.2
        ).exp()  # ORIGIN
        total = torch.zeros(N).scatter_add(0, edges[0], weight)
        adjacency = torch.sparse_coo_tensor(
            edges, weight / (total[edges[0]] + 1e-16), (N, N), check_invariants=True
        )
        return torch.sparse.mm(adjacency, h)


loops = torch.arange(N).expand(2, -1)
edges = torch.cat([loops, torch.randint(N, (2, 200))], 1)
counts, labels = torch.poisson(torch.rand(N, 12) * 60), torch.randint(3, (N,))
first, second = GraphAttention(12, 16), GraphAttention(16, 3)
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 2e-2)
for _step in range(300):
    loss = F.cross_entropy(second(F.elu(first(counts, edges)), edges), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
