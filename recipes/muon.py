"""The Muon optimiser (Jordan et al. 2024), which trains small networks in far fewer steps.

`torch.optim.Muon` rejects convolution kernels, and uses bfloat16, which most CPUs only emulate.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the published coefficients, for five iterations
ADAM_RMS = 0.2  # scales updates to the RMS of AdamW's, so that one learning rate serves both


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved close to 1 by Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for `kernels`, and AdamW for the parameters in `others`."""

    def __init__(
        self, kernels: list[Tensor], others: list[Tensor], lr: float, weight_decay: float
    ) -> None:
        groups: list[dict[str, Any]] = [
            {"params": kernels, "weight_decay": weight_decay},
            {"params": others},
        ]
        super().__init__(groups, lr, weight_decay=0)
        self._momenta = [torch.zeros_like(kernel) for kernel in kernels]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for kernel, momentum in zip(group["params"], self._momenta, strict=True):
            momentum.lerp_(kernel.grad, 1 - MOMENTUM)
            update = orthogonalise_matrix(kernel.grad.lerp(momentum, MOMENTUM).flatten(1))
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            step_size = group["lr"] * ADAM_RMS * max(update.shape) ** 0.5
            kernel.sub_(update.view(kernel.shape), alpha=step_size)
            kernel.grad = None  # so that AdamW skips it
        return super().step(closure)
