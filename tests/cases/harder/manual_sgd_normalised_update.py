"""Hand-written normalised SGD divides a zero gradient by its norm."""

import torch

torch.manual_seed(0)
w = torch.randn(4, requires_grad=True)
for step in range(10):
    margin = -50 if step == 5 else 10
    loss = (margin - torch.randn(8, 4) @ w).relu().mean()
    loss.backward()
    with torch.no_grad():
        w -= 0.1 * w.grad / w.grad.norm()  # ORIGIN
        w.grad = None
