"""Independent counts."""

from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..model import Request
from ..numerics import log_product
from ..parameters import LONGEST_LOG_STEP, Device, Diagonal, Information, Placement, Rate, Slot
from .base import Family, Shape, either, resolve_batch, resolve_size

__all__ = ["Poisson"]


class Poisson(Family):
    """Independent counts with mean λ.

    log p(x) = Σⱼ xⱼ log λⱼ - λⱼ - log xⱼ!

    `rate` or `log_rate` is `(*batch_shape, n_features)`.

    >>> round(Poisson(rate=1e7)(1e7).item(), 5)
    -8.97799
    """

    closed_form = ("rate",)

    def __init__(
        self,
        *,
        n_features: int | None = None,
        rate: Any = None,
        log_rate: Any = None,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        raw = either(Rate(), rate=rate, log_rate=log_rate)
        shape = () if raw is None else raw.shape
        d = resolve_size("n_features", n_features, *shape[-1:])
        batch = resolve_batch(batch_shape, shape[:-1])
        placement = Placement.of(dtype, device, rate, log_rate)
        super().__init__(d, batch, rate=Slot(Rate(), batch, (d,), raw, placement, noise=0.5))

    @property
    def rate(self) -> Tensor:
        return self.slots["rate"].value()

    def log_density(self, rows: Rows) -> Tensor:
        log_rate, x = self.slots["rate"].read(), rows.x.double().T
        base = (x.abs() + 1).lgamma().sum(0) + log_rate.exp().sum(-1, keepdim=True)
        outside = (x - x.round().clamp_min(0)).abs().gt(0).any(0)
        return (log_product(log_rate, x) - base).masked_fill(outside, -torch.inf)

    def draw(self, index: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.poisson(self.slots["rate"]().reshape(-1, self.n_features)[index], generator)

    def statistics(self, rows: Rows, shares: Tensor) -> tuple[Tensor, Tensor]:
        return shares.sum(-1), shares @ rows.x.double()

    def expected_statistics(self, count: Tensor) -> tuple[Tensor, Tensor]:
        return count, count.unsqueeze(-1) * self.slots["rate"]()

    def maximize(self, sums: tuple[Tensor, Tensor], request: Request) -> None:
        slot, (count, total) = self.slots["rate"], sums
        if slot in request.slots:
            slot.assign(total / count.unsqueeze(-1), count > request.negligible)

    def width(self, rows: Rows) -> int:
        return self.batch_shape.numel() + self.n_features

    def unsupported(self, x: Tensor) -> tuple[Tensor, str]:
        x = x.double()
        return x != x.round().clamp_min(0), "A Poisson takes only counts: 0, 1, 2 and so on."

    def embed(self, x: Tensor) -> Tensor:
        return x.sqrt()  # equal variance at every rate

    def centres(self) -> Tensor | None:
        return None if self.slots["rate"].is_placeholder else self.slots["rate"]().sqrt()

    def information(self, count: Tensor) -> dict[Slot, Information]:
        slot = self.slots["rate"]
        return {slot: Diagonal(count.unsqueeze(-1) * slot(), LONGEST_LOG_STEP)}
