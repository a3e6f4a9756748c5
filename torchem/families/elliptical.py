"""How the normal and Student's t are fitted: priors, the M-step, the start and the floor."""

import math
from typing import Any

import torch
from torch import Tensor

from ..data import Data, Rows
from ..hooks import Finding, Request, Seen, Share, Start
from ..numerics import all_hold, finite
from ..parameters import Information, Predictor, Slot
from ..priors import Prior, PseudoRows, ScatterAnchor, ScatterPrior
from ..statistics import Bordered, Moments, Residuals
from .covariance import LowRank
from .ellipsoid import Ellipsoid
from .regression import least_squares

__all__ = ["Elliptical"]

# The least variance, as a share of the squared spread of its column.
_FLOOR = 1e-8
# About a regression, whose residuals may be any amount narrower: just clear of rounding.
_RESIDUAL_FLOORS = {torch.float64: 1e-22, torch.float32: 4e-12}
# A residual counts as real from this many roundings of its column, and this share of its deviation.
_ROUNDINGS, _RESOLVED = 100, 1e-6
# A component is nearly singular when few rows give it this share of the pooled variance.
_SINGULAR = 1e-3
_FEW_ROWS_PER_FEATURE = 3
_FACTOR_STEPS = 4


class Elliptical(Ellipsoid):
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
        if self.has_modules:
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
            middle, of_outputs = like.inputs.mean(), not isinstance(like, Residuals)
            slope, intercept = (one * of_outputs for one in self.location.affine())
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
            return type(like)(
                Moments(middle, count, torch.zeros_like(middle), gram), own, slope @ gram
            )

        return regression if self._regresses else outputs

    def _pool(self, tensor: Tensor) -> Tensor:
        """The sum over the last batch axis."""
        return tensor.sum(len(self.batch_shape) - 1, keepdim=True) if self.batch_shape else tensor

    def _floor(self, spread: Tensor, mean: Tensor) -> Tensor:
        """The least variances: a share of each column's units, and what rounding x would give."""
        variance = self.structure.over_columns(spread * spread)
        if not all_hold(variance):  # a constant column has no units
            variance = variance.where(variance > 0, 1.0)
        squares = mean * mean
        if self.tied and self.batch_shape:
            squares = squares.amin(-2, keepdim=True)
        if variance.shape[-1] == 1:
            squares = squares.amin(-1, keepdim=True)
        # Sums resolve a column's regression on other columns no better than `_FLOOR` allows for.
        regression = isinstance(self.location, Predictor) and self.location.conditional
        precise = regression and not (self.structure.full or self.structure.rank)
        least = _RESIDUAL_FLOORS.get(self.scatter.raw.dtype, _FLOOR) if precise else _FLOOR
        floor = torch.maximum(least * variance, self._eps() ** 2 / 16 * squares)
        if self.scatter.raw.dtype == torch.float64:
            return floor
        # float32 must hold the reciprocal of a scale, and the ratio of two.
        largest = variance.amax().clamp_min(1.0) if self.structure.full else 1.0
        return floor.clamp_min(1e-70 * largest)

    def residual_spread(self, spread: Tensor, x: Tensor, given: Tensor | None) -> Tensor:
        """The units of a full covariance's floor, from a sample.

        A column that the covariates and the columns before it nearly determine gets those of its
        residuals, unless they are only rounding.
        """
        if self.priors:
            return spread
        g = self.location.module.in_features if self._regresses else 0
        x = torch.cat([self.location.inputs(given, x.dtype), x], 1) if g else x
        if len(x := x[x.isfinite().all(1)]) <= 2 * x.shape[1]:
            return spread
        root = torch.linalg.qr(x - x.mean(0), "r").R[g:, g:] / len(x) ** 0.5
        residual, rounding = root.diagonal().abs(), self._eps() * x[:, g:].abs().amax(0)
        real = residual > torch.maximum(_ROUNDINGS * rounding, _RESOLVED * root.norm(dim=0))
        return spread.minimum(100 * residual).where(real, spread)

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

        if cushion and not self.tied:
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
        if not all_hold(spread):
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
        if isinstance(self.scatter, Predictor) or any(
            one.conditional for one in self.predictors().values()
        ):
            self._start_from_constants(start, share)
        if (
            isinstance(self.location, Predictor)
            and self.location.conditional
            and not self._regresses
        ):
            rows = start.view(start.sample)
            self.location.regress(rows.given, rows.x, share(start.sample), start.request.slots)
        if isinstance(self.scatter, Slot):
            self.guess(start, share)

    def guess(self, start: Start, share: Share) -> None:
        request, rows = start.request, start.view(start.sample)
        wants_scatter = self.scatter in request.slots
        if isinstance(self.location, Slot) and (self.location in request.slots or wants_scatter):
            self._rough_guess(rows, share(start.sample), start)

        def step(blocks: Any) -> None:
            sums = self.gather(start, share, blocks, self._unweighted_sums)
            count = (sums.outputs if isinstance(sums, Bordered) else sums).count
            # One more row with the pooled covariance, so that no cluster starts out collapsed.
            self.estimate(sums, count, request, start.data.row_weight if self.batch_shape else 0.0)

        for _ in range(_FACTOR_STEPS * (wants_scatter and isinstance(self.structure, LowRank))):
            step([start.sample])
        step(start.data)

    def _unweighted_sums(self, rows: Rows, shares: Tensor) -> Any:
        if self._is_plain(rows):
            return self._moments(rows, shares, shares)
        return self.measure(rows).collect(shares, shares)

    def _rough_guess(self, rows: Rows, shares: Tensor, start: Start) -> None:
        """An origin near the rows, and variances to fill gaps and to find factors with."""
        x, request = rows.x.double(), start.request
        if self._is_plain(rows) and not self.structure.rank:
            if self.location in request.slots:
                means = (shares @ x) / (count := shares.sum(-1, True))
                self.location.write(
                    means if all_hold(count) else means.where(count != 0, x.mean(0))
                )
            return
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
        result = super().information(count, seen) if len(self.slots) > 2 or self.has_modules else {}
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
