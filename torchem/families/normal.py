"""The multivariate normal distribution."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributions
from typing_extensions import Unpack

from ..data import Rows
from ..derived import derived
from ..hooks import Collect, Request
from ..kernels import (
    ENTRY_CHUNKS,
    Fused,
    entry_scores,
    operators,
    select_host,
    select_operator,
    select_sampler,
)
from ..numerics import invert_lower
from ..statistics import Bordered
from . import monomials
from .arguments import Common, Reading
from .covariance import Scatter
from .elliptical import Elliptical

__all__ = ["Normal"]

# With more columns, a matrix product for each model draws faster than the kernel.
_MOST_COLOURED, _MOST_COLOURED_ALONE = 48, 24


def _score(distance: Tensor, log_det: Tensor, size: Tensor | int) -> Tensor:
    return -0.5 * (distance + (log_det + size * math.log(2 * math.pi)))


class Normal(Elliptical):
    """A normal distribution over `n_features` columns.

    log p(x) = -((x - μ)ᵀ Σ⁻¹ (x - μ) + log det 2πΣ) / 2

    `mean` is `(*batch_shape, D)`. By `covariance_type`, `covariance` is `(*batch_shape, D, D)`
    ("full"), `(*batch_shape, D)` ("diag") or `(*batch_shape,)` ("spherical"). "tied", "tied_diag"
    and "tied_spherical" share one over the last batch axis, which they leave out. "low_rank" is
    `loadings @ loadings.T + diag(noise)`, with `rank` columns of loadings. Where the covariance is
    diagonal, `log_scale` may give the logs of the standard deviations instead.

    >>> round(Normal(mean=[0.0, 0.0], covariance=1.0)([0.0, 0.0]).item(), 4)
    -1.8379
    """

    closed_form = ("mean", "covariance")
    mean = Reading()

    def __init__(
        self,
        *,
        covariance_type: str = "full",
        mean: Any = None,
        covariance: Any = None,
        log_scale: Any = None,
        rank: int | None = None,
        loadings: Any = None,
        noise: Any = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            common, mean, Scatter(covariance_type, covariance, log_scale, rank, loadings, noise)
        )

    @property
    def covariance(self) -> Any:
        return self.read_scatter()

    def _gaps_backend(self, rows: Rows) -> Any:
        if self.structure.full or self.structure.rank or not self._has_gaps(rows):
            return None
        backend = select_host(rows.x, self.batch_shape.numel(), rows.plan)
        if backend is None or self.has_modules:
            return None
        return backend if monomials.cancels_little(self.gaussians(), rows.x.dtype, None) else None

    def fuses(self, rows: Rows) -> bool:
        return super().fuses(rows) or self._gaps_backend(rows) is not None

    def fuse(self, rows: Rows, log_weights: Tensor | None = None) -> Fused | None:
        if backend := self._gaps_backend(rows):
            return monomials.with_gaps(backend, rows, self.gaussians(log_weights))
        backend = self._backend(rows)
        return backend and Fused(
            backend,
            rows.x,
            self.gaussians(log_weights),
            unpack=lambda moments: self.from_moments(moments, moments.count, rows.plan),
        )

    def compiled_log_sum(self, rows: Rows, log_weights: Callable[[], Tensor]) -> Tensor | None:
        backend = select_operator(rows.x, self.batch_shape.numel(), rows.plan)
        if backend is None or not self._is_plain(rows):
            return None
        return operators.log_sum(backend, rows.x, *self.gaussians(log_weights()))

    def _decodes(self, rows: Rows) -> bool:
        return self.suits_entries(rows) and not (self.structure.full or self.structure.rank)

    def width(self, rows: Rows) -> float:
        return super().width(rows) / (
            ENTRY_CHUNKS if self._decodes(rows) else 1
        ) + self.fused_width(rows)

    def fused_width(self, rows: Rows) -> float:
        return self.n_features / 16 if self._gaps_backend(rows) else 0

    def examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        if self._is_plain(rows):
            return self._scores(rows, self.gaussians()), lambda shares: self._moments(
                rows, shares, shares
            )
        if fused := self.fuse(rows):
            return fused.scores(), partial(fused.sums, plan=rows.plan)
        distance, log_det, size, collect = self.measure(rows)
        return _score(distance, log_det, size), lambda shares: collect(shares, shares)

    def log_density(self, rows: Rows) -> Tensor:
        def exact(x: Tensor, mean: Tensor, raw: Tensor) -> Tensor:
            survey = self.structure.survey(raw.double(), (x.double() - mean).mT, None)
            return _score(survey.distance, survey.log_det, self.n_features)

        if self._decodes(rows):
            return entry_scores(exact, rows.x, *self.raws(rows.given, dtype=torch.float32).values())
        return self.examine(rows)[0]

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        return self._unweighted_sums(rows, shares)

    def _unweighted_sums(self, rows: Rows, shares: Tensor) -> Any:
        if self._gaps_backend(rows) and (fused := self.fuse(rows)):
            return fused.sums(shares, rows.plan)
        return super()._unweighted_sums(rows, shares)

    def expected_statistics(self, count: Tensor) -> Any:
        return self.expected_sums(count)

    def maximize(self, sums: Any, request: Request) -> None:
        if sums != ():
            self.estimate(
                sums, (sums.outputs if isinstance(sums, Bordered) else sums).count, request
            )

    def tails(self, x: Tensor, **raws: Tensor) -> tuple[Tensor, Tensor]:
        z = self.standardize(x, raws)
        return torch.special.log_ndtr(z), torch.special.log_ndtr(-z)

    @derived
    def _roots(self) -> Tensor:
        """The flat batch's Cholesky factors, or their diagonals `(M, D, 1)`."""
        gaussians = self.gaussians()
        whitener = gaussians.whitener
        roots = invert_lower(whitener) if gaussians.full else 1 / whitener.unsqueeze(-1)
        return roots.reshape(-1, *roots.shape[-2:])

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        noise = self.standard_noise(index, generator)
        full = self.structure.full or self.structure.rank
        most = _MOST_COLOURED if self.batch_shape.numel() > 1 else _MOST_COLOURED_ALONE
        few = not full or self.n_features <= most
        if few and (sampler := select_sampler(noise)) and not self.has_modules:
            return sampler.colour(noise, index, self._flat_location(noise.dtype), self._roots())
        centre, noise = self.colour(noise, index, generator, given)
        return noise.add_(centre)

    def export(self, given: Tensor | None) -> distributions.Distribution:
        mean, raw = self.raws_by_row(given).values()
        return self.structure.normal(mean.to(self.dtype), raw)
