"""The multivariate normal distribution."""

import math
from typing import Any

import torch
from torch import Tensor

from ..data import Data, Rows
from ..kernels import Fused, Gaussians, plain, select
from ..model import Finding, Request, Share, Start
from ..numerics import may_hold
from ..parameters import Constraint, Device, Information, Placement, Slot, as_value
from ..statistics import Moments
from .base import Family, Shape, check, resolve_batch, resolve_size
from .covariance import STRUCTURES, OneByOne

__all__ = ["Normal"]

# The least variance, as a share of the squared spread of its column.
_FLOOR = 1e-8
# A component is nearly singular when few rows give it this share of the pooled variance.
_SINGULAR = 1e-3
_FEW_ROWS_PER_FEATURE = 3


class Normal(Family):
    """A normal distribution over `n_features` columns.

    log p(x) = -((x - μ)ᵀ Σ⁻¹ (x - μ) + log det 2πΣ) / 2

    `mean` is `(*batch_shape, D)`. By `covariance_type`, `covariance` is `(*batch_shape, D, D)`
    ("full"), `(*batch_shape, D)` ("diag") or `(*batch_shape,)` ("spherical"). "tied", "tied_diag"
    and "tied_spherical" share one over the last batch axis, which they leave out.

    >>> round(Normal(mean=[0.0, 0.0], covariance=1.0)([0.0, 0.0]).item(), 4)
    -1.8379
    """

    closed_form = ("mean", "covariance")

    def __init__(
        self,
        *,
        n_features: int | None = None,
        covariance_type: str = "full",
        mean: Any = None,
        covariance: Any = None,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if covariance_type not in STRUCTURES:
            raise ValueError(
                f"covariance_type must be one of {list(STRUCTURES)}, not {covariance_type!r}."
            )
        structure, tied = STRUCTURES[covariance_type], covariance_type.startswith("tied")
        placement = Placement.of(dtype, device, mean, covariance)
        mean, covariance = as_value(mean, "mean"), as_value(covariance, "covariance")
        mean_shape = () if mean is None else mean.shape
        columns = () if covariance is None or not structure.ndim else covariance.shape[-1:]
        d = resolve_size("n_features", n_features, *mean_shape[-1:], *columns)
        if structure.full and d == 1:
            structure = OneByOne()
        event, raw = structure.event_shape(d), None
        if covariance is not None:
            raw = check(structure.constraint, structure.from_user(covariance, d), "covariance")
            if tied and raw.ndim > len(event):
                raw = raw.unsqueeze(-len(event) - 1)
        covariance_batch = () if raw is None else raw.shape[: -len(event)]
        batch = resolve_batch(batch_shape, mean_shape[:-1], covariance_batch)
        # The larger first, so that a model too large for memory is refused at once.
        of_covariance = Slot(structure.constraint, batch, event, raw, placement, tied=tied)
        of_mean = Slot(Constraint(), batch, (d,), mean, placement, noise=1.0)
        super().__init__(d, batch, mean=of_mean, covariance=of_covariance)
        self.covariance_type, self.structure, self.tied = covariance_type, structure, tied

    @property
    def mean(self) -> Tensor:
        return self.slots["mean"].value()

    @property
    def covariance(self) -> Tensor:
        value = self.slots["covariance"].value()
        if self.tied and self.batch_shape:
            value = value.squeeze(len(self.batch_shape) - 1)
        return self.structure.to_user(value)

    def set_value(self, name: str, value: Tensor) -> None:
        if name == "covariance":
            value = self.structure.from_user(value, self.n_features)
            event_ndim = len(self.slots[name].event_shape)
            if self.tied and value.ndim > event_ndim:
                value = value.unsqueeze(-event_ndim - 1)
        super().set_value(name, value)

    def gaussians(self, log_weights: Tensor | None = None) -> Gaussians:
        """The kernels' view: the last batch axis is K, or a new one if there is none."""
        slots, constraint, d = self.slots, self.structure.constraint, self.n_features
        mean, raw = slots["mean"].read(), slots["covariance"].read()
        if not self.batch_shape:
            mean, raw = mean[None], raw[None]
        log_scales, whitener = constraint.log_scales(raw), constraint.whitener(raw)
        if whitener.shape[-1] != d:
            log_scales, whitener = (t.expand(*t.shape[:-1], d) for t in (log_scales, whitener))
        offset = torch.rsub(log_scales.sum(-1), -0.5 * d * math.log(2 * math.pi))
        offset = offset.expand(mean.shape[:-1]) if log_weights is None else offset + log_weights
        return Gaussians(mean, whitener, offset)

    def _backend(self, rows: Rows) -> Any:
        return select(rows.x, self.batch_shape.numel(), rows.plan)

    def fuses(self, rows: Rows) -> bool:
        return self._backend(rows) is not None

    def fuse(self, rows: Rows, log_weights: Tensor | None = None) -> Fused | None:
        backend = self._backend(rows)
        return backend and Fused(backend, rows.x, self.gaussians(log_weights))

    def width(self, rows: Rows) -> int:
        if self.fuses(rows):
            return -(-self.batch_shape.numel() // 16)  # only the result, which need not be cached
        return plain.width(rows.x, self.batch_shape.numel(), self.structure.full)

    def log_density(self, rows: Rows) -> Tensor:
        fused = self.fuse(rows)
        scores = fused.scores() if fused else plain.scores(rows.x, self.gaussians())
        return scores if self.batch_shape else scores[0]

    def draw(self, index: Tensor, generator: torch.Generator | None) -> Tensor:
        dtype, slot = torch.promote_types(self.dtype, torch.float32), self.slots["covariance"]
        mean = self.slots["mean"].raw.to(dtype).reshape(-1, self.n_features)
        noise = mean.new_empty(len(index), self.n_features).normal_(generator=generator)
        shared_by = len(mean) // slot.batch_shape.numel()
        raw = slot.read().reshape(-1, *slot.event_shape)
        return self.structure.colour(raw, index // shared_by, noise).add_(
            mean.index_select(0, index)
        )

    def statistics(self, rows: Rows, shares: Tensor) -> Moments:
        if not self.batch_shape:
            shares = shares[None]
        if fused := self.fuse(rows):
            moments = fused.moments(shares, rows.plan)
        else:
            origin = self.slots["mean"].read().view(*shares.shape[:-1], -1)
            moments = plain.moments(rows.x, shares, origin, self.structure.full)
        return moments if self.batch_shape else moments.map(lambda part: part[0])

    def expected_statistics(self, count: Tensor) -> Moments:
        mean, covariance = self.slots["mean"].read(), self.slots["covariance"]()
        rows = count.unsqueeze(-1).expand_as(mean)
        second = covariance * (rows.unsqueeze(-1) if self.structure.full else rows)
        return Moments(mean, count, torch.zeros_like(mean), second)

    def _pool(self, tensor: Tensor) -> Tensor:
        """The sum over the last batch axis."""
        return tensor.sum(len(self.batch_shape) - 1, keepdim=True) if self.batch_shape else tensor

    def _floor(self, spread: Tensor, mean: Tensor) -> Tensor:
        """The least variances: a share of each column's units, and what rounding x would give."""
        variance = self.structure.over_columns(spread * spread)
        if may_hold(variance == 0):  # a constant column has no units
            variance = variance.where(variance > 0, 1.0)
        squares = mean * mean
        if self.tied and self.batch_shape:
            squares = squares.amin(-2, keepdim=True)
        if variance.shape[-1] == 1:
            squares = squares.amin(-1, keepdim=True)
        return torch.maximum(_FLOOR * variance, self._eps() ** 2 / 16 * squares)

    def _eps(self) -> float:
        return 2.0**-52 if self.slots["mean"].raw.dtype == torch.float64 else 2.0**-23

    def _overall_spread(self, moments: Moments) -> Tensor:
        """The standard deviation of all rows, or 0 where it is only rounding."""
        columns = Moments(moments.origin, moments.count, moments.first, moments.squares)
        count = self._pool(columns.count[..., None])
        mean = self._pool(columns.first + columns.count[..., None] * columns.origin) / count
        variance = self._pool(columns.about(mean).second) / count
        noise = 1e-5 * self._pool(columns.second) / count + 1e-30 * mean * mean
        return variance.where(variance > noise, 0.0).sqrt()

    def maximize(self, sums: Moments, request: Request) -> None:
        mean_slot, covariance_slot = self.slots["mean"], self.slots["covariance"]
        live = sums.count > request.negligible
        count = sums.count.clamp_min(1e-300).unsqueeze(-1)
        if mean_slot in request.slots:
            shift = sums.first / count
            mean, scatter = sums.origin + shift, sums.scatter(shift)
            mean_slot.write(mean, live)
        else:
            mean = mean_slot.read()
            scatter = sums.about(mean).second
        if covariance_slot not in request.slots:
            return
        squares, spread = sums.squares, request.spread
        if self.tied:
            scatter, squares, count, live = map(self._pool, (scatter, squares, count, live))
            live = live > 0
        if may_hold(spread == 0):
            spread = spread.where(spread > 0, self._overall_spread(sums))
        covariance = scatter.div_(count.unsqueeze(-1) if sums.full else count)
        floor = self._floor(spread, mean)
        raw = self.structure.estimate(covariance, squares / count, floor, self._eps())
        covariance_slot.write(raw, live)

    def initialize(self, start: Start, share: Share, centres: Tensor) -> None:
        mean_slot, request = self.slots["mean"], start.request
        if mean_slot in request.slots:
            mean_slot.write(centres)  # an origin near the rows
        elif self.slots["covariance"] not in request.slots:
            return
        sums = self.gather(start.data, share)
        count = sums.count.unsqueeze(-1)
        shift = (sums.first / count).nan_to_num(0.0)
        # One more row with the pooled covariance, so that no cluster starts out collapsed.
        total = self._pool(count.unsqueeze(-1) if sums.full else count)
        pooled = (self._pool(sums.scatter(shift)) / total).nan_to_num(0.0)
        centre = sums.origin + shift if mean_slot in request.slots else mean_slot.read()
        sums, row = sums.about(centre), start.data.row_weight if self.batch_shape else 0.0
        self.maximize(
            Moments(centre, sums.count + row, sums.first, sums.second + row * pooled), request
        )

    def centres(self) -> Tensor | None:
        return None if self.slots["mean"].is_placeholder else self.slots["mean"].read()

    def information(self, count: Tensor) -> dict[Slot, Information]:
        slots, count = self.slots, count.unsqueeze(-1)
        pooled = self._pool(count) if self.tied else count
        raw = slots["covariance"].read()
        parts = self.structure.information(raw, self.n_features, count, pooled)
        return dict(zip((slots["mean"], slots["covariance"]), parts))

    def _log_floor(self, spread: Tensor) -> Tensor:
        return 0.5 * self._floor(spread, self.slots["mean"].read()).log()

    def lower_bounds(self, spread: Tensor) -> dict[Slot, Tensor]:
        return {self.slots["covariance"]: self.structure.bounds(self._log_floor(spread))}

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        slot = self.slots["covariance"]
        if slot.frozen:
            return []
        log_scales = self.structure.constraint.log_scales(slot.read())
        floored = (log_scales < self._log_floor(data.spread) + 0.05).any(-1) & (count > 0)
        variances, weights = (2 * log_scales).exp(), count.unsqueeze(-1)
        pooled = self._pool(weights * variances) / self._pool(weights)
        thin = (variances < _SINGULAR * pooled).any(-1) & (count > 0)
        few = count < _FEW_ROWS_PER_FEATURE * (self.n_features + 1) * data.row_weight
        singular = thin & few & ~floored
        windfall = count * (0.5 * pooled.log() - log_scales).clamp_min(0).mean(-1) * self.n_features
        return [
            Finding("floor", slot, floored, windfall.where(thin & floored, 0.0)),
            Finding("singular", slot, singular, windfall.where(singular, 0.0)),
        ]

    def extra_repr(self) -> str:
        return f"covariance_type={self.covariance_type!r}, {super().extra_repr()}"
