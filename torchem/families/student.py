"""The multivariate Student t distribution."""

import math
from typing import Any

import torch
from torch import Tensor, distributions
from typing_extensions import Unpack

from ..data import Rows
from ..derived import derived
from ..draws import log_gamma_draws
from ..hooks import Collect, Request
from ..kernels import Fused, Students, Tempered, select_host
from ..numerics import all_finite
from ..parameters import Positive, Slot
from ..special import beta_tails, digamma_gap, inverse_digamma_gap, log_rising_ratio
from .arguments import Argument, Common, Reading
from .covariance import Scatter
from .elliptical import Elliptical
from .imputed import refuse_undefined

__all__ = ["StudentT"]

# Beyond the second, a t is a normal to rounding.
_LOG_DF = (math.log(1e-3), math.log(1e12))


def _beyond_normal(df: Tensor, size: Tensor | int) -> Tensor:
    """What the log of the normalising constant adds to a normal's."""
    return log_rising_ratio(df / 2, size / 2 + 0 * df)


def _gap_offset(df: Tensor, size: Tensor | int) -> Tensor:
    """The part of E[g - 1 - log g], for a row's gamma variable g, that no distance changes."""
    return digamma_gap((df + size) / 2) - (size / df).log1p()


class StudentT(Elliptical):
    """A normal whose covariance each row divides by a Gamma(df / 2, df / 2), which EM infers.

    `scale_matrix` takes the shapes and types of `Normal`'s covariance. `scale`, the root of its
    diagonal, gives one with no correlations. `df` is `(*batch_shape,)`; `freeze("df")` holds it.

    >>> round(StudentT(df=1.0, loc=0.0, scale=1.0)(0.0).exp().item(), 4)
    0.3183
    """

    names, scalars = ("loc", "scale_matrix"), ("df",)
    closed_form = ("loc", "scale_matrix", "df")
    loc, df = Reading(), Reading()

    def __init__(
        self,
        *,
        df: Any = None,
        loc: Any = None,
        scale: Any = None,
        scale_matrix: Any = None,
        log_scale: Any = None,
        covariance_type: str = "full",
        rank: int | None = None,
        loadings: Any = None,
        noise: Any = None,
        **common: Unpack[Common],
    ) -> None:
        scatter = Scatter.of_scales(
            covariance_type, scale, log_scale, scale_matrix, rank, loadings, noise
        )
        freedom = Argument(Positive(), {"df": df}, scalar=True, noise=0.0, around=math.log(8))
        super().__init__(common, loc, scatter, freedom)

    @property
    def scale_matrix(self) -> Any:
        return self.read_scatter()

    @property
    def scale(self) -> Tensor:
        """`(*batch_shape, n_features)`."""
        logs = self.structure.log_marginal_scales(self.scatter.read())
        return logs.exp().expand(*self.batch_shape, self.n_features).to(self.dtype)

    @derived
    def _freedom(self, given: Tensor | None) -> Tensor:
        slot = self.slots["df"]
        return slot() if isinstance(slot, Slot) else slot(given)[..., 0].exp()

    def examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        if (fused := self.fuse(rows)) is None:
            return self._examine(rows)

        def sums(shares: Tensor) -> Any:
            found = fused.sums(shares, rows.plan)
            return found if all_finite(found[2]) else self._examine(rows)[1](shares)

        return fused.scores(), sums

    def _examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        distance, log_det, size, collect = self.measure(rows)
        df = self._freedom(rows.given)
        half, log_excess = (df + size) / 2, (distance / df).log1p()
        constant = _beyond_normal(df, size) - (log_det + size * math.log(2 * math.pi)) / 2

        def sums(shares: Tensor) -> Any:
            precision = (df + size) / (df + distance)
            gap = (size - distance) / (df + distance) + log_excess + _gap_offset(df, size)
            return collect(shares * precision, shares), shares.sum(-1), (shares * gap).sum(-1)

        return torch.addcmul(constant, half, log_excess, value=-1), sums

    def log_density(self, rows: Rows) -> Tensor:
        return self.examine(rows)[0]

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        return self.examine(rows)[1](shares)

    def _tempers(self, rows: Rows) -> bool:
        on_host = select_host(rows.x, self.batch_shape.numel(), rows.plan) is not None
        return on_host and not self.has_modules

    @derived
    def _students(self, log_weights: Tensor | None) -> Students:
        (mean, whitener, offset), df = self.gaussians(log_weights), self.slots["df"]()[..., 0]
        return Students(mean, whitener, offset + _beyond_normal(df, self.n_features), df)

    def fuse(self, rows: Rows, log_weights: Tensor | None = None) -> Fused | None:
        if not (self._tempers(rows) and (backend := self._backend(rows))):
            return None
        students = self._students(log_weights)

        def sums(found: Tempered) -> Any:
            gap = found.excess + found.count * _gap_offset(students.df, self.n_features)
            return self.from_moments(found.moments, found.count, rows.plan), found.count, gap

        return Fused(backend, rows.x, students, unpack=sums)

    def fused_width(self, rows: Rows) -> float:
        return 0 if self._tempers(rows) else self.width(rows)

    def width(self, rows: Rows) -> float:
        return max(super().width(rows), 0 if self._tempers(rows) else self.batch_shape.numel() / 2)

    def expected_statistics(self, count: Tensor) -> Any:
        slot = self.slots["df"]
        gap = digamma_gap(slot()[..., 0] / 2) if isinstance(slot, Slot) else 0.0
        return self.expected_sums(count), count, count * gap

    def maximize(self, sums: Any, request: Request) -> None:
        moments, count, gap = sums
        if moments != ():
            self.estimate(moments, count, request)
        if (slot := self.slots["df"]) in request.slots:
            raw = (2 * inverse_digamma_gap(gap / count)).log().clamp(*_LOG_DF)
            slot.write(raw.unsqueeze(-1), count > request.negligible)

    def curvatures(self, **raws: Tensor) -> dict[str, Tensor]:
        half = raws["df"].exp() / 2
        complete = (half * (half * half.polygamma(1) - 1)).where(half < 1e3, 0.5)
        return {**super().curvatures(**raws), "df": complete}

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return {**super().limits(spread), "df": _LOG_DF}

    def tails(self, x: Tensor, **raws: Tensor) -> tuple[Tensor, Tensor]:
        z, df = self.standardize(x, raws), raws["df"].exp()
        # (1 + z / √(df + z²)) / 2 is Beta(df / 2, df / 2).
        return beta_tails(df / 2, df / 2, 2 * (z / df.sqrt()).asinh())

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        centre, noise = self.colour(self.standard_noise(index, generator), index, generator, given)
        half = self.raws_at(index, given, "df")["df"].exp() / 2
        stretch = ((half.log() - log_gamma_draws(half, generator)) / 2).exp()
        largest = torch.finfo(self.dtype).max
        return (centre + noise * stretch).clamp(-largest, largest)

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        freedom = self._freedom(rows.given) + (~rows.x.isnan()).sum(-1)
        means = torch.where(freedom > 1, 0.0, torch.nan).unsqueeze(-1)
        refuse_undefined("StudentT with df of at most 1", means, rows, shares)
        return super().fill(rows, shares, axes)

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        if known is None:
            super().narrow(columns, known)
            return
        distance, size = (
            self.measure(known).distance[0].movedim(-1, 0),
            self.n_features - len(columns),
        )
        df = self.slots["df"]()[..., 0]
        super().narrow(columns, known)
        raw = self.structure.scaled(self.scatter.read(), ((df + distance) / (df + size)).log() / 2)
        self.scatter.take(raw, len(self.scatter.event_shape))
        self.slots["df"].write((df + size).log().unsqueeze(-1))

    def export(self, given: Tensor | None) -> distributions.Distribution | None:
        if self.n_features > 1:
            return None
        loc, raw, df = self.raws_by_row(given).values()
        scale = self.structure.log_marginal_scales(raw).exp()
        df, loc, scale = (value.to(self.dtype) for value in (df.exp(), loc, scale))
        return distributions.Independent(distributions.StudentT(df, loc, scale), 1)
