"""A location and a scatter matrix: their values, and the distances of rows from them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Rows
from ..derived import derived
from ..draws import draw, rows_at
from ..kernels import Fused, Gaussians, Plan, plain, select, select_host, sum_rows
from ..numerics import dense, is_traced, may_hold
from ..parameters import Constraint, Predictor, Slot
from ..statistics import Bordered, Moments, Residuals
from . import factors
from .arguments import Argument, Common, placement_of, resolve_batch, resolve_size
from .base import Family, average
from .covariance import LowRank, Scatter
from .gaps import Gaps
from .surveys import Survey, factor_sums

__all__ = ["Ellipsoid", "Measured"]

_MOST_DENSE = 128
# Enough for an origin that lies among the covariates.
_ORIGIN_ROWS = 1024
# With fewer deviations than this, forming them all is as cheap.
_FEWEST_EXPANDED = 1 << 16


class Measured(NamedTuple):
    """As in `Survey`, with the count of observed entries, and sums under weights and shares."""

    distance: Tensor
    log_det: Tensor
    size: Tensor | int
    collect: Callable[[Tensor, Tensor], Any]


class Ellipsoid(Family):
    """A density that depends on x through its Mahalanobis distance from a location."""

    # Of the location's slot and the scatter's.
    names = ("mean", "covariance")
    branches, slowed_by_gaps = False, True

    def __init__(self, common: Common, location: Any, scatter: Scatter, *others: Argument) -> None:
        centre = Argument(Constraint(), {self.names[0]: location}, noise=1.0)
        d = resolve_size("n_features", common.get("n_features"), *centre.sizes(), *scatter.sizes())
        structure, argument = scatter.resolve(self.names[1], d)
        event = structure.event_shape(d)
        found = centre.batch(), argument.batch(len(event)), *(one.batch() for one in others)
        batch = resolve_batch(common.get("batch_shape"), *found)
        placement = placement_of(common, location, *scatter, *(one.source for one in others))
        # The larger first, so that a model too large for memory is refused at once.
        of_scatter = argument.build(batch, event, placement)
        slots = {self.names[0]: centre.build(batch, (d,), placement), self.names[1]: of_scatter}
        super().__init__(
            d, batch, **slots, **{one.name: one.build(batch, (1,), placement) for one in others}
        )
        self.covariance_type, self.structure, self.tied = scatter.kind, structure, scatter.tied
        self.missing = common.get("missing", False)

    # Values.

    def _slot(self, name: str) -> Any:
        """Every call asks many times, and a module's attributes are slow to look up."""
        return self._modules["slots"]._modules[name]  # type: ignore[union-attr]

    @property
    def location(self) -> Any:
        return self._slot(self.names[0])

    @property
    def scatter(self) -> Any:
        return self._slot(self.names[1])

    @property
    def _regresses(self) -> bool:
        """Whether the location is a linear map that least squares can fit."""
        linear = isinstance(self.location, Predictor) and self.location.linear
        return linear and not isinstance(self.structure, LowRank)

    def _origin(self) -> Tensor:
        """The location; for a module, the zero that its residuals lie around."""
        if isinstance(self.location, Slot):
            return self.location.read()
        return torch.zeros(
            *self.batch_shape, self.n_features, dtype=torch.float64, device=self.device
        )

    def untie(self) -> None:
        self.tied = self.scatter.tied = False
        self.covariance_type = self.covariance_type.removeprefix("tied_").replace("tied", "full")

    def _readable(self, value: Tensor, matrix: bool = True) -> Tensor:
        """Variances in the model's dtype, whose range is smaller than that of their roots.

        One that would round to 0 becomes the least number. Where one would overflow, all stay
        float64.
        """
        matrix &= value.ndim > len(self.batch_shape) + 1
        variances, limits = value.diagonal(0, -2, -1) if matrix else value, torch.finfo(self.dtype)
        if may_hold(variances < limits.tiny):
            lift = (limits.tiny - variances).clamp_min(0).detach()
            value = value + (lift.diag_embed() if matrix else lift)
        overflows = value.is_cpu and not is_traced() and (variances > limits.max).any()
        return value if overflows else value.to(self.dtype)

    def read_scatter(self) -> Any:
        if isinstance(self.scatter, Predictor):
            return self.scatter.module
        value = self._readable(self.structure.constraint.to_value(self.scatter.read()))
        if self.tied and self.batch_shape:
            value = value.squeeze(len(self.batch_shape) - 1)
        return self.structure.to_user(value)

    def _factors(self) -> Tensor:
        if not isinstance(self.structure, LowRank):
            raise ValueError("Only covariance_type='low_rank' has loadings and noise.")
        return self.scatter.read()

    @property
    def loadings(self) -> Tensor:
        """Of a low-rank covariance, `(*batch_shape, D, rank)`."""
        return self._factors()[..., 1:].to(self.dtype)

    @property
    def noise(self) -> Tensor:
        """The variances that a low-rank covariance adds to its diagonal, `(*batch_shape, D)`."""
        return self._readable((2 * self._factors()[..., 0]).exp(), matrix=False)

    def user_value(self, name: str) -> Tensor:
        value = super().user_value(name)
        return self.structure.to_user(value) if name == self.names[1] else value

    def set_value(self, name: str, value: Tensor) -> None:
        if name == self.names[1]:
            value = self.structure.from_user(value, self.n_features)
            event_ndim = len(self.scatter.event_shape)
            if self.tied and value.ndim > event_ndim:
                value = value.unsqueeze(-event_ndim - 1)
        super().set_value(name, value)

    def mahalanobis(self, x: Any, *, given: Any = None, backend: str = "auto") -> Tensor:
        """The squared Mahalanobis distance of each row, `(*rows, *batch_shape)`."""
        rows, shape = self.read(x, backend, given=given)
        if self._has_gaps(rows):  # no kernel gives their distances, so chunks must suit torch
            rows.plan.backend = "torch"
        return self.present(self.per_row(lambda chunk: self.measure(chunk).distance, rows), shape)

    # Distances.

    def _has_gaps(self, rows: Rows) -> bool:
        integrates = self.missing or rows.plan.gaps
        return integrates and rows.remember(
            "has gaps", lambda: bool(len(rows) and rows.x.amax().isnan())
        )

    def _is_plain(self, rows: Rows) -> bool:
        """Whether the kernels' contractions serve."""
        constant = isinstance(self.location, Slot) and isinstance(self.scatter, Slot)
        if self.structure.rank:  # a kernel on the whole matrix, where that is faster
            constant = (
                constant
                and self.n_features <= _MOST_DENSE
                and select_host(rows.x, self.batch_shape.numel(), rows.plan) is not None
            )
        return constant and not self._has_gaps(rows)

    def _expands(self, rows: Rows) -> bool:
        """Whether `factors` serves."""
        if not self.structure.rank or self.has_modules or self._has_gaps(rows):
            return False
        large = rows.x.numel() * self.batch_shape.numel() >= _FEWEST_EXPANDED
        return large and self._cancels_little(rows.x.dtype)

    @derived
    def _cancels_little(self, dtype: torch.dtype) -> bool:
        return factors.expands(dtype, self.location.read(), self.scatter.read())

    @derived
    def gaussians(self, log_weights: Tensor | None = None) -> Gaussians:
        """The kernels' view, in which the last batch axis is K."""
        mean, raw, d = self.location.read(), self.scatter.read(), self.n_features
        log_scales, whitener = self.structure.whitening(raw)
        if whitener.shape[-1] != d:
            log_scales, whitener = (t.expand(*t.shape[:-1], d) for t in (log_scales, whitener))
        offset = torch.rsub(log_scales.sum(-1), -0.5 * d * math.log(2 * math.pi))
        offset = offset.expand(mean.shape[:-1]) if log_weights is None else offset + log_weights
        return Gaussians(mean, whitener, offset)

    def _backend(self, rows: Rows) -> Any:
        backend = select(rows.x, self.batch_shape.numel(), rows.plan)
        return backend if backend and self._is_plain(rows) else None

    def fuses(self, rows: Rows) -> bool:
        return self._backend(rows) is not None

    def _scores(self, rows: Rows, gaussians: Gaussians) -> Tensor:
        backend = self._backend(rows)
        return (
            Fused(backend, rows.x, gaussians).scores()
            if backend
            else plain.scores(rows.x, gaussians)
        )

    def _pools(self, plan: Plan) -> bool:
        return plan.pools and self.tied and self.structure.full and bool(self.batch_shape)

    def from_moments(self, moments: Moments, count: Tensor, plan: Plan) -> Moments | Bordered:
        """The M-step's sums, from a kernel's moments of rows whose shares add up to `count`."""
        if not self.structure.rank:
            return moments.pool() if self._pools(plan) else moments
        return factor_sums(self.scatter.read(), moments.about(self.location.read()), count)

    def _moments(self, rows: Rows, weights: Tensor, shares: Tensor) -> Moments | Bordered:
        if backend := self._backend(rows):
            moments = Fused(backend, rows.x, self.gaussians()).sums(weights, rows.plan)
        elif self._pools(rows.plan):
            moments = plain.pooled_moments(rows.x, weights, self.location.read())
        else:
            moments = plain.moments(rows.x, weights, self.location.read(), self.structure.full)
        return self.from_moments(
            moments, moments.count if weights is shares else shares.sum(-1), rows.plan
        )

    def width(self, rows: Rows) -> float:
        k, d = self.batch_shape.numel(), self.n_features
        if self.fuses(rows):
            return k / 16  # only the result, which need not be cached
        if self._is_plain(rows):
            return plain.width(rows.x, k, self.structure.full)
        if self._expands(rows):  # larger chunks, because each prepares the slopes again
            return (d + k * (self.structure.rank + 1)) / 8
        extra = rows.given[:1].numel() if self._regresses and rows.given is not None else 0
        if self._regression_backend(rows):
            return k * d / 4 + extra / 16
        if not self._has_gaps(rows):
            return k * (d + extra)
        if self.structure.full:
            extra += rows.remember(
                "gaps squared",
                lambda: (
                    sum(int(part.isnan().sum(1).square().sum()) for part in rows.x.split(1 << 16))
                    // len(rows)
                ),
            )
        # Larger chunks, because each has its own patterns to invert.
        return k * (d + extra + self.structure.rank**2) / 4

    def _survey(self, rows: Rows) -> tuple[Survey, Tensor, Gaps | None]:
        """With the location, `(*batch, D, n)` or with 1 in place of n."""
        raws, full, gaps = self.raws(rows.given), self.structure.full, None
        centre = raws[self.names[0]].mT
        z = dense(rows.x.T, torch.float64) - centre
        if self._has_gaps(rows):
            gaps = rows.remember(("gaps", full), lambda: Gaps.of(rows.x, full))
            z = z.masked_fill_(gaps.mask, 0.0)
        return self.structure.survey(raws[self.names[1]], z, gaps), centre, gaps

    def _regression_backend(self, rows: Rows) -> Any:
        """A kernel for the products of the covariates."""
        if not self._regresses or self._has_gaps(rows) or rows.x.requires_grad:
            return None
        k = self.batch_shape.numel() * self.location.module.in_features
        return select_host(rows.x, k, rows.plan)

    def _covariate_moments(self, rows: Rows, weights: Tensor) -> tuple[Moments, Tensor]:
        """With the covariates less the moments' origin, `(n, G)`, in float64."""

        def centred() -> tuple[Tensor, Tensor]:
            given = self.location.inputs(rows.given, rows.given.dtype)  # type: ignore[union-attr]
            spaced = given[:: max(1, len(given) // _ORIGIN_ROWS)].double()
            middle = spaced.sum(0) / max(len(spaced), 1)
            given = given.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
            return given.sub_(middle), middle

        given, middle = rows.remember("centred covariates", centred)
        if not (backend := self._regression_backend(rows)):
            return Moments.of(given.T, weights, middle, True), given
        zeros = middle.new_zeros(*self.batch_shape, len(middle))
        about = Gaussians(zeros, (zeros + 1).diag_embed(), zeros[..., 0])
        moments = Fused(backend, given, about).sums(weights, rows.plan)
        return replace(moments, origin=zeros + middle), given

    @derived
    def _bare_gaussians(self) -> tuple[Gaussians, Tensor]:
        """Without their offsets, and the log-determinants `(*batch, 1)`."""
        mean, whitener, offset = self.gaussians()
        log_det = -2 * offset.unsqueeze(-1) - self.n_features * math.log(2 * math.pi)
        return Gaussians(mean, whitener, torch.zeros_like(offset)), log_det

    def measure(self, rows: Rows) -> Measured:
        d = self.n_features
        if self._is_plain(rows):
            bare, log_det = self._bare_gaussians()
            distance = -2 * self._scores(rows, bare).double()
            return Measured(distance, log_det, d, partial(self._moments, rows))
        if self._expands(rows):
            distance, log_det, sums = factors.measure(
                rows.x, self.location.read(), self.scatter.read()
            )
            return Measured(distance, log_det, d, sums)
        survey, centre, gaps = self._survey(rows)

        def collect(weights: Tensor, shares: Tensor) -> Any:
            if isinstance(self.scatter, Predictor):
                return ()
            if not self._regresses:
                moments = Moments.of(survey.filled, weights, self._origin(), self.structure.full)
                sums: Any = survey.finish(moments, weights, shares)
                return sums.pool() if self._pools(rows.plan) else sums
            inputs, given = self._covariate_moments(rows, weights)
            kind, y, origin = Residuals, survey.filled, self._origin()  # type: Any, Tensor, Tensor
            if not rows.plan.pools:
                kind, origin = Bordered, centre.sum(-1) / max(len(rows), 1)
                y = y + (centre - origin.unsqueeze(-1))
            outputs = Moments.of(y, weights, origin, self.structure.full)
            cross = sum_rows(y * weights.unsqueeze(-2), given, self._regression_backend(rows))
            return kind(inputs, survey.finish(outputs, weights, shares), cross)

        size = d if gaps is None else d - gaps.mask.sum(0).double()
        return Measured(survey.distance, survey.log_det, size, collect)

    def standardize(self, x: Tensor, raws: dict[str, Tensor]) -> Tensor:
        """One column in units of its scale."""
        log_scales = self.structure.log_marginal_scales(raws[self.names[1]])
        return (x - raws[self.names[0]]) * (-log_scales).exp()

    def standard_noise(self, index: Tensor, generator: torch.Generator | None) -> Tensor:
        dtype = torch.promote_types(self.dtype, torch.float32)
        return draw("normal", (index.shape[0], self.n_features), dtype, index.device, generator)

    @derived
    def _flat_location(self, dtype: torch.dtype) -> Tensor:
        return self.location.read().type(dtype).reshape(-1, self.n_features)

    @derived
    def _palette(self, dtype: torch.dtype) -> Tensor:
        raw = self.scatter.read().reshape(-1, *self.scatter.event_shape)
        return self.structure.palette(raw).type(dtype)

    def colour(
        self, noise: Tensor, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """For each listed model, its location, and its row of noise with its scatter."""
        dtype = noise.dtype
        if isinstance(self.location, Slot):
            centre = rows_at(self._flat_location(dtype), index)
        else:
            centre = self.raws_at(index, given, self.names[0])[self.names[0]].to(dtype)
        if isinstance(self.scatter, Predictor):
            whitener = self.structure.constraint.whitener(
                self.raws_at(index, given, self.names[1])[self.names[1]]
            ).to(dtype)
            if self.structure.full:
                return centre, torch.linalg.solve_triangular(
                    whitener, noise[..., None], upper=False
                )[..., 0]
            return centre, noise / whitener
        shared_by = self.batch_shape.numel() // self.scatter.batch_shape.numel()
        own = index // shared_by if shared_by > 1 else index
        return centre, self.structure.colour(self._palette(dtype), own, noise, generator)

    # Gaps.

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        survey, centre, _ = self._survey(rows)
        return average((survey.filled + centre).mT, shares, axes)

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        if self.has_modules:
            super().narrow(columns, known)
        centre, raw = self.location.read(), self.scatter.read()
        if known is not None:
            survey, origin, _ = self._survey(known)
            centre = (survey.filled + origin)[0].movedim(-1, 0)
            raw = raw.expand(*self.batch_shape, *self.scatter.event_shape)
            self.untie()
        self.structure, raw = self.structure.narrow(
            raw, self.n_features, columns, known is not None
        )
        self.n_features, self.priors = len(columns), {}
        self.location.take(centre[..., columns], 1)
        self.scatter.take(raw, len(self.structure.event_shape(len(columns))))
        if self.covariance_type in ("full", "tied"):  # one column is stored as a diagonal
            self.scatter.constraint = self.structure.constraint
