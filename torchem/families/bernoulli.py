"""Independent binary features."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..data import Rows
from ..model import Request
from ..numerics import log_product
from ..parameters import (
    LONGEST_LOG_STEP,
    Device,
    Diagonal,
    Information,
    Placement,
    Probability,
    Slot,
)
from .base import Family, Shape, either, resolve_batch, resolve_size

__all__ = ["Bernoulli"]


class Bernoulli(Family):
    """Independent features that are each 1 with probability p, and otherwise 0.

    log p(x) = Σⱼ xⱼ log pⱼ + (1 - xⱼ) log(1 - pⱼ)

    `probs` or `logits` is `(*batch_shape, n_features)`.

    >>> Bernoulli(probs=0.25)([1, 0, 2]).exp().detach()
    tensor([0.2500, 0.7500, 0.0000])
    """

    closed_form = ("probs",)

    def __init__(
        self,
        *,
        n_features: int | None = None,
        probs: Any = None,
        logits: Any = None,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        raw = either(Probability(), probs=probs, logits=logits)
        shape = () if raw is None else raw.shape
        d = resolve_size("n_features", n_features, *shape[-1:])
        batch = resolve_batch(batch_shape, shape[:-1])
        placement = Placement.of(dtype, device, probs, logits)
        super().__init__(
            d, batch, probs=Slot(Probability(), batch, (d,), raw, placement, noise=0.5)
        )

    @property
    def probs(self) -> Tensor:
        return self.slots["probs"].value()

    @property
    def logits(self) -> Tensor:
        return self.slots["probs"].read().to(self.dtype)

    def log_density(self, rows: Rows) -> Tensor:
        logits = self.slots["probs"].read()
        log_probs = logsigmoid(torch.cat([logits, -logits], -1))
        x = rows.x.double().T
        outside = (x * (1 - x)).abs().gt(0).any(0)
        return log_product(log_probs, torch.cat([x, 1 - x])).masked_fill(outside, -torch.inf)

    def draw(self, index: Tensor, generator: torch.Generator | None) -> Tensor:
        probs = self.slots["probs"]().reshape(-1, self.n_features)
        return torch.bernoulli(probs[index], generator=generator)

    def statistics(self, rows: Rows, shares: Tensor) -> tuple[Tensor, Tensor]:
        x = rows.x.double()
        return shares @ x, shares @ (1 - x)

    def expected_statistics(self, count: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.slots["probs"].read()
        return count[..., None] * logits.sigmoid(), count[..., None] * (-logits).sigmoid()

    def maximize(self, sums: tuple[Tensor, Tensor], request: Request) -> None:
        slot, (ones, zeros) = self.slots["probs"], sums
        if slot in request.slots:
            slot.write(ones.log() - zeros.log(), ones[..., 0] + zeros[..., 0] > request.negligible)

    def width(self, rows: Rows) -> int:
        return self.batch_shape.numel() + self.n_features

    def unsupported(self, x: Tensor) -> tuple[Tensor, str]:
        return (x != 0) & (x != 1), "A Bernoulli takes only 0 and 1: threshold that column."

    def centres(self) -> Tensor | None:
        return None if self.slots["probs"].is_placeholder else self.slots["probs"]()

    def information(self, count: Tensor) -> dict[Slot, Information]:
        logits = self.slots["probs"].read()
        variance = logits.sigmoid() * (-logits).sigmoid()
        return {self.slots["probs"]: Diagonal(count[..., None] * variance, LONGEST_LOG_STEP)}
