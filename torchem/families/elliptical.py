"""What the normal and Student's t share: a location, a scatter matrix, and their M-step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Data, Rows
from ..hooks import Finding, Request, Seen, Share, Start
from ..kernels import Fused, Gaussians, plain, select
from ..numerics import finite, may_hold
from ..parameters import Constraint, Information, Predictor, Slot
from ..priors import Prior, PseudoRows, ScatterAnchor, ScatterPrior
from ..statistics import Bordered, Moments, add_up
from .arguments import Argument, Common, placement_of, resolve_batch, resolve_size
from .base import Family, average
from .covariance import LowRank, Scatter
from .gaps import Gaps
from .regression import least_squares
from .surveys import Survey

__all__ = ["Elliptical", "Measured"]

# The least variance, as a share of the squared spread of its column.
_FLOOR = 1e-8
# A component is nearly singular when few rows give it this share of the pooled variance.
_SINGULAR = 1e-3
_FEW_ROWS_PER_FEATURE = 3
_FACTOR_STEPS = 4


class Measured(NamedTuple):
    """As in `Survey`, with the count of observed entries, and sums under weights and shares."""

    distance: Tensor
    log_det: Tensor
    size: Tensor | int
    collect: Callable[[Tensor, Tensor], Any]


class Elliptical(Family):
    """A density that depends on x through its Mahalanobis distance from a location."""

    # Of the location's slot and the scatter's.
    names = ("mean", "covariance")
    branches = False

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

    @property
    def location(self) -> Any:
        return self.slots[self.names[0]]

    @property
    def scatter(self) -> Any:
        return self.slots[self.names[1]]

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

    def read_scatter(self) -> Any:
        if isinstance(self.scatter, Predictor):
            return self.scatter.module
        value = self.structure.constraint.to_value(self.scatter.read()).to(self.dtype)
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
        return (2 * self._factors()[..., 0]).exp().to(self.dtype)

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
        return self.present(self.per_row(lambda chunk: self.measure(chunk).distance, rows), shape)

    # Distances.

    def _has_gaps(self, rows: Rows) -> bool:
        integrates = self.missing or rows.plan.gaps
        return integrates and rows.remember(
            "has gaps", lambda: bool(rows.x.sum().isnan() and rows.x.isnan().any())
        )

    def _is_plain(self, rows: Rows) -> bool:
        """Whether the kernels' contractions serve."""
        constant = isinstance(self.location, Slot) and isinstance(self.scatter, Slot)
        return constant and not isinstance(self.structure, LowRank) and not self._has_gaps(rows)

    def gaussians(self, log_weights: Tensor | None = None) -> Gaussians:
        """The kernels' view: the last batch axis is K, or a new one if there is none."""
        constraint, d = self.structure.constraint, self.n_features
        mean, raw = self.location.read(), self.scatter.read()
        if not self.batch_shape:
            mean, raw = mean[None], raw[None]
        log_scales, whitener = constraint.log_scales(raw), constraint.whitener(raw)
        if whitener.shape[-1] != d:
            log_scales, whitener = (t.expand(*t.shape[:-1], d) for t in (log_scales, whitener))
        offset = torch.rsub(log_scales.sum(-1), -0.5 * d * math.log(2 * math.pi))
        offset = offset.expand(mean.shape[:-1]) if log_weights is None else offset + log_weights
        return Gaussians(mean, whitener, offset)

    def _backend(self, rows: Rows) -> Any:
        return select(rows.x, self.batch_shape.numel(), rows.plan) if self._is_plain(rows) else None

    def fuses(self, rows: Rows) -> bool:
        return self._backend(rows) is not None

    def _scores(self, rows: Rows, gaussians: Gaussians) -> Tensor:
        backend = self._backend(rows)
        scores = (
            Fused(backend, rows.x, gaussians).scores()
            if backend
            else plain.scores(rows.x, gaussians)
        )
        return scores if self.batch_shape else scores[0]

    def _moments(self, rows: Rows, weights: Tensor) -> Moments:
        if not self.batch_shape:
            weights = weights[None]
        if backend := self._backend(rows):
            moments = Fused(backend, rows.x, self.gaussians()).sums(weights, rows.plan)
        else:
            origin = self.location.read().view(*weights.shape[:-1], -1)
            moments = plain.moments(rows.x, weights, origin, self.structure.full)
        return moments if self.batch_shape else moments.map(lambda part: part[0])

    def width(self, rows: Rows) -> int:
        k, d = self.batch_shape.numel(), self.n_features
        if self.fuses(rows):
            return -(-k // 16)  # only the result, which need not be cached
        if self._is_plain(rows):
            return plain.width(rows.x, k, self.structure.full)
        extra = rows.given[:1].numel() if self._regresses and rows.given is not None else 0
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
        return -(-k * (d + extra + self.structure.rank**2) // 4)

    def _survey(self, rows: Rows) -> tuple[Survey, Tensor, Gaps | None]:
        """With the location, `(*batch, D, n)` or with 1 in place of n."""
        raws, full, gaps = self.raws(rows.given), self.structure.full, None
        centre = raws[self.names[0]].mT
        z = rows.x.T.to(torch.float64, memory_format=torch.contiguous_format) - centre
        if self._has_gaps(rows):
            gaps = rows.remember(("gaps", full), lambda: Gaps.of(rows.x, full))
            z = z.masked_fill_(gaps.mask, 0.0)
        return self.structure.survey(raws[self.names[1]], z, gaps), centre, gaps

    def measure(self, rows: Rows) -> Measured:
        d = self.n_features
        if self._is_plain(rows):
            mean, whitener, offset = self.gaussians()
            distance = (
                -2
                * self._scores(rows, Gaussians(mean, whitener, torch.zeros_like(offset))).double()
            )
            log_det = -2 * offset.reshape(*self.batch_shape, 1) - d * math.log(2 * math.pi)
            return Measured(distance, log_det, d, lambda weights, _: self._moments(rows, weights))
        survey, centre, gaps = self._survey(rows)

        def collect(weights: Tensor, shares: Tensor) -> Any:
            if isinstance(self.scatter, Predictor):
                return ()
            if not self._regresses:
                moments = Moments.of(survey.filled, weights, self._origin(), self.structure.full)
                return survey.finish(moments, weights, shares)
            given = self.location.inputs(rows.given, torch.float64)
            middle = given.sum(0) / max(len(given), 1)
            origin = centre.sum(-1) / max(len(given), 1)
            given, y = (given - middle).T, survey.filled + (centre - origin.unsqueeze(-1))
            outputs: Any = survey.finish(
                Moments.of(y, weights, origin, self.structure.full), weights, shares
            )
            return Bordered(
                Moments.of(given, weights, middle, True),
                outputs,
                (y * weights.unsqueeze(-2)) @ given.T,
            )

        size = d if gaps is None else d - gaps.mask.sum(0).double()
        return Measured(survey.distance, survey.log_det, size, collect)

    def standardize(self, x: Tensor, raws: dict[str, Tensor]) -> Tensor:
        """One column in units of its scale."""
        log_scales = self.structure.log_marginal_scales(raws[self.names[1]])
        return (x - raws[self.names[0]]) * (-log_scales).exp()

    def noise_at(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """For each listed model, its location and a normal draw with its scatter."""
        dtype, d = torch.promote_types(self.dtype, torch.float32), self.n_features
        noise = torch.empty(len(index), d, dtype=dtype, device=self.device).normal_(
            generator=generator
        )
        if isinstance(self.location, Slot):
            centre = self.location.raw.to(dtype).reshape(-1, d).index_select(0, index)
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
        raw = self.scatter.read().reshape(-1, *self.scatter.event_shape)
        return centre, self.structure.colour(raw, index // shared_by, noise, generator)

    # Gaps.

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        survey, centre, _ = self._survey(rows)
        return average((survey.filled + centre).mT, shares, axes)

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        if self.predictors():
            super().narrow(columns, known)
        centre, raw = self.location.read(), self.scatter.read()
        if known is not None:
            survey, origin, _ = self._survey(known)
            centre = (survey.filled + origin)[0].movedim(-1, 0)
            raw = raw.expand(*self.batch_shape, *self.scatter.event_shape)
            self.tied = False
            self.covariance_type = self.covariance_type.removeprefix("tied_").replace(
                "tied", "full"
            )
        self.structure, raw = self.structure.narrow(
            raw, self.n_features, columns, known is not None
        )
        self.n_features, self.priors = len(columns), {}
        self.location.take(centre[..., columns], 1)
        self.scatter.take(raw, len(self.structure.event_shape(len(columns))))
        self.scatter.tied = self.tied
        if self.covariance_type in ("full", "tied"):  # one column is stored as a diagonal
            self.scatter.constraint = self.structure.constraint

    # Priors.

    def adopt_prior(self, name: str, prior: Any) -> dict[str, Any]:
        if not isinstance(prior, ScatterPrior):
            return super().adopt_prior(name, prior)
        if isinstance(self.scatter, Predictor):
            raise TypeError(f"{type(prior).__name__} needs a covariance that is not a module.")
        self.try_prior(self.names[1], prior)
        return {self.names[1]: prior}

    def _pseudo_rows(self, spread: Tensor) -> PseudoRows | None:
        prior = self.priors.get(self.names[1])
        if isinstance(prior, ScatterPrior):
            return prior.on(spread.device).rows(self.n_features, spread)
        return None

    def log_kernel(self, rows: PseudoRows) -> tuple[Tensor, Tensor | float]:
        """The log-likelihood of pseudo-rows: the scatter's part, and the location's."""
        raw, d = self.raws(None, self.names[1])[self.names[1]], self.n_features
        if rows.dense:
            survey = self.structure.survey(raw, torch.linalg.cholesky_ex(rows.scatter).L, None)
            trace = survey.distance.sum(-1)
        else:
            survey = self.structure.survey(raw, raw.new_zeros(d, 1), None)
            trace = (self.structure.precisions(self.scatter.read(), d) * rows.scatter).sum(-1)
        log_det = survey.log_det[..., 0]
        of_scatter = -0.5 * (rows.count * log_det + trace)
        if rows.mean is None:
            return of_scatter, 0.0
        if isinstance(self.location, Predictor):
            raise TypeError("A prior with a mean needs a location that is not a module.")
        shift = (self.location.read() - rows.mean.expand(*self.batch_shape, d)).unsqueeze(-1)
        distance = self.structure.survey(raw, shift, None).distance[..., 0]
        constant = d * math.log(2 * math.pi / rows.mean_count)
        return of_scatter, -0.5 * (rows.mean_count * distance + log_det + constant)

    def anchors(self, count: float) -> dict[str, Prior]:
        if self.predictors():
            return super().anchors(count)
        raw = self.scatter.read()
        sharing = self.batch_shape.numel() // self.scatter.batch_shape.numel()
        value = self.structure.constraint.to_value(raw)
        dense = self.structure.full or isinstance(self.structure, LowRank)
        scatter = (
            count * sharing * (value if dense else value.expand(*value.shape[:-1], self.n_features))
        )
        return {
            self.names[1]: ScatterAnchor(
                self.location.read(), scatter, dense, count, sharing * (count - 1)
            )
        }

    # The M-step.

    def closed_form_slots(self) -> list[Slot]:
        if isinstance(self.scatter, Predictor):  # the location is then no plain average
            return []
        prior = self.priors.get(self.names[1])
        absorbed = isinstance(prior, ScatterPrior) and not isinstance(self.structure, LowRank)
        slots = [self.scatter] if prior is None or absorbed else []
        on_location = [name for name in self.priors if name.partition(".")[0] == self.names[0]]
        if not on_location and (isinstance(self.location, Slot) or self._regresses):
            slots = [
                *(self.location.weights.values() if self._regresses else [self.location]),
                *slots,
            ]
        others = (self.slots[name] for name in self.closed_form[2:] if name not in self.priors)
        return [slot for slot in (*slots, *others) if isinstance(slot, Slot) and not slot.frozen]

    def expected_sums(self, count: Tensor) -> Any:
        """`collect`'s sums for `count` draws from each model."""
        if isinstance(self.scatter, Predictor):
            return ()
        raw, mean, structure = self.scatter.read(), self._origin(), self.structure
        rows = count.unsqueeze(-1).expand_as(mean)
        if structure.full:
            second = structure.constraint.to_value(raw) * rows.unsqueeze(-1)
        else:
            second = (2 * structure.log_marginal_scales(raw)).exp() * rows
        outputs, total = (
            Moments(mean, count, torch.zeros_like(mean), second),
            count[..., None, None],
        )
        if isinstance(structure, LowRank):
            zeros = torch.zeros_like(raw[..., 0, 1:])
            inputs = Moments(zeros, count, zeros, total * (zeros + 1).diag_embed())
            return Bordered(inputs, outputs, total * raw[..., 1:])

        def regression(like: Bordered) -> Bordered:
            """With covariates as they were seen."""
            (slope, intercept), middle = self.location.affine(), like.inputs.mean()
            gram = (
                finite(like.inputs.about(middle).second / like.inputs.count[..., None, None])
                * total
            )
            explained = slope @ gram @ slope.mT
            origin = intercept + (slope @ middle.unsqueeze(-1)).squeeze(-1)
            own = Moments(
                origin,
                count,
                outputs.first,
                second + (explained if structure.full else explained.diagonal(dim1=-2, dim2=-1)),
            )
            return Bordered(
                Moments(middle, count, torch.zeros_like(middle), gram), own, slope @ gram
            )

        return regression if self._regresses else outputs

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
        return 2.0**-52 if self.scatter.raw.dtype == torch.float64 else 2.0**-23

    def _overall_spread(self, moments: Moments) -> Tensor:
        """The standard deviation of all rows, or 0 where it is only rounding."""
        columns = Moments(moments.origin, moments.count, moments.first, moments.squares)
        count = self._pool(columns.count[..., None])
        mean = self._pool(columns.first + columns.count[..., None] * columns.origin) / count
        variance = self._pool(columns.about(mean).second) / count
        noise = 1e-5 * self._pool(columns.second) / count + 1e-30 * mean * mean
        return variance.where(variance > noise, 0.0).sqrt()

    def _locate(
        self, moments: Moments, live: Tensor, request: Request, prior: PseudoRows | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Move a constant location. Returns it, the scatter about it, and the squares summed."""
        if prior is not None and prior.mean is not None:
            nothing = moments * 0.0
            moments = moments + Moments(
                prior.mean.expand_as(moments.origin),
                nothing.count + prior.mean_count,
                nothing.first,
                nothing.second,
            )
        if self.location not in request.slots:
            mean = self._origin()
            return mean, moments.about(mean).second, moments.squares
        shift = moments.first / moments.count.clamp_min(1e-300).unsqueeze(-1)
        mean = moments.origin + shift
        self.location.write(mean, live)
        return mean, moments.scatter(shift), moments.squares

    def estimate(self, sums: Any, count: Tensor, request: Request, cushion: float = 0.0) -> None:
        """The M-step from `collect`'s sums of `count` rows.

        `cushion` more rows have the pooled covariance.
        """
        prior, structure = self._pseudo_rows(request.spread), self.structure
        outputs = sums.outputs if isinstance(sums, Bordered) else sums
        if prior is not None and prior.mean is not None:
            count = count + 1
        live = count > request.negligible
        if self._regresses:
            mean, (scatter, squares) = (
                self._origin(),
                least_squares(sums, self.location, request.slots, live),
            )
        else:
            mean, scatter, squares = self._locate(outputs, live, request, prior)
        if self.scatter not in request.slots:
            return
        loadings = None
        if isinstance(structure, LowRank):
            loadings = structure.loadings(sums, mean, self.location in request.slots)
            scatter = scatter - loadings.square().sum(-1)
            loadings = loadings / count.clamp_min(1e-300).sqrt()[..., None, None]
        count = count.unsqueeze(-1)

        def per_row(total: Tensor, rows: Tensor) -> Tensor:
            return total / (rows.unsqueeze(-1) if structure.full else rows).clamp_min(1e-300)

        if cushion:
            scatter = scatter + cushion * per_row(self._pool(scatter), self._pool(count))
            count = count + cushion
        if self.tied:
            scatter, squares, count = map(self._pool, (scatter, squares, count))
        if prior is not None:
            extra = prior.scatter
            if prior.dense != structure.full:
                extra = extra.diagonal(dim1=-2, dim2=-1) if prior.dense else extra.diag_embed()
            scatter, count = scatter + extra, count + prior.count
        spread = request.spread
        if may_hold(spread == 0):
            spread = spread.where(spread > 0, self._overall_spread(outputs))
        floor = self._floor(spread, mean)
        raw = structure.estimate(
            per_row(scatter, count), squares / count.clamp_min(1e-300), floor, self._eps()
        )
        if loadings is not None:
            raw = torch.cat([raw.unsqueeze(-1), loadings], -1)
        self.scatter.write(raw, count[..., 0] > request.negligible)

    # The start.

    def initialize(self, start: Start, share: Share) -> None:
        if not any(slot in start.request.slots for slot in self.find()):
            return
        if isinstance(self.scatter, Predictor) or (
            isinstance(self.location, Predictor) and self.location.linear
        ):
            self._start_from_constants(start, share)
        if isinstance(self.scatter, Slot):
            self.guess(start, share)

    def guess(self, start: Start, share: Share) -> None:
        request, rows = start.request, start.view(start.sample)
        wants_scatter = self.scatter in request.slots
        if isinstance(self.location, Slot) and (self.location in request.slots or wants_scatter):
            self._rough_guess(rows, share(start.sample), start)

        def step(blocks: Any) -> None:
            pieces = (
                own for block in blocks for own in block.chunks(self.width(start.view(block)))
            )
            sums = add_up(
                self._unweighted_sums(start.view(piece), share(piece)) for piece in pieces
            )
            sums = start.data.ranks.total(sums) if blocks is start.data else sums
            count = (sums.outputs if isinstance(sums, Bordered) else sums).count
            # One more row with the pooled covariance, so that no cluster starts out collapsed.
            self.estimate(sums, count, request, start.data.row_weight if self.batch_shape else 0.0)

        for _ in range(_FACTOR_STEPS * (wants_scatter and isinstance(self.structure, LowRank))):
            step([start.sample])
        step(start.data)

    def _unweighted_sums(self, rows: Rows, shares: Tensor) -> Any:
        if self._is_plain(rows):
            return self._moments(rows, shares)
        return self.measure(rows).collect(shares, shares)

    def _rough_guess(self, rows: Rows, shares: Tensor, start: Start) -> None:
        """An origin near the rows, and variances to fill gaps and to find factors with."""
        x, request = rows.x.double(), start.request
        seen = x.isfinite()
        middle = finite(x.where(seen, torch.nan).nanmean(0))
        z = (x - middle).where(seen, 0.0)
        count = shares @ seen.double()
        shift = finite(shares @ z / count)
        if self.location in request.slots:
            self.location.write(middle + shift)
        if self.scatter in request.slots and (self.missing or isinstance(self.structure, LowRank)):
            variances = finite(
                self._pool(shares @ (z * z) - count * shift * shift) / self._pool(count)
            )
            variances = variances.maximum(self._floor(request.spread, middle.expand_as(variances)))
            raw = self.structure.from_variances(
                variances.expand(*self.scatter.batch_shape, -1), start.generator
            )
            self.scatter.write(raw)

    def centres(self) -> Tensor | None:
        known = (
            not self.conditional
            and isinstance(self.location, Slot)
            and not self.location.is_placeholder
        )
        return self.location.read() if known else None

    # Gradient steps and diagnosis.

    def curvatures(self, **raws: Tensor) -> dict[str, Tensor]:
        raw, d = raws[self.names[1]], self.n_features
        of_scatter = torch.full_like(raw, 2 * d / raw.shape[-1])
        return dict(zip(self.names, (self.structure.precisions(raw, d), of_scatter)))

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        result = (
            super().information(count, seen) if len(self.slots) > 2 or self.predictors() else {}
        )
        if isinstance(self.scatter, Slot):
            count = count.unsqueeze(-1)
            pooled = self._pool(count) if self.tied else count
            of_location, result[self.scatter] = self.structure.information(
                self.scatter.read(), self.n_features, count, pooled
            )
            if isinstance(self.location, Slot):
                result[self.location] = of_location
        return result

    def _log_floor(self, spread: Tensor) -> Tensor:
        return 0.5 * self._floor(spread, self._origin()).log()

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        if isinstance(self.scatter, Predictor):
            return {}
        return {self.names[1]: (self.structure.bounds(self._log_floor(spread)), math.inf)}

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        slot = self.scatter
        if isinstance(slot, Predictor) or slot.frozen:
            return []
        log_scales = self.structure.constraint.log_scales(slot.read())
        floored = (log_scales < self._log_floor(data.spread) + 0.05).any(-1) & (count > 0)
        variances, weights = (2 * log_scales).exp(), count.unsqueeze(-1)
        pooled = self._pool(weights * variances) / self._pool(weights)
        thin = (variances < _SINGULAR * pooled).any(-1) & (count > 0)
        columns = self.n_features + (self.location.module.in_features if self._regresses else 0)
        few = count < _FEW_ROWS_PER_FEATURE * (columns + 1) * data.row_weight
        singular = thin & few & ~floored
        windfall = count * (0.5 * pooled.log() - log_scales).clamp_min(0).mean(-1) * self.n_features
        return [
            Finding("floor", slot, floored, windfall.where(thin & floored, 0.0)),
            Finding("singular", slot, singular, windfall.where(singular, 0.0)),
        ]

    def extra_repr(self) -> str:
        return f"covariance_type={self.covariance_type!r}, {super().extra_repr()}"
