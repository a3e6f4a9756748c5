"""Counts that vary more than a Poisson's."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus
from typing_extensions import Unpack

from ..data import Rows
from ..draws import draw_like, log_gamma_draws, poisson_draws
from ..hooks import Request, Share, Start
from ..kernels import KERNEL_CHUNKS, Fused, chunk_size
from ..numerics import masked_product
from ..parameters import Positive, Probability, Rate
from ..special import (
    beta_tails,
    digamma_gap,
    inverse_digamma_gap,
    log1m_exp,
    log_factorial,
    log_rising_ratio,
)
from .arguments import Argument, Common, Reading
from .columnwise import Columnwise, is_count
from .exponential import ExponentialFamily
from .tables import cells_of

__all__ = ["Geometric", "NegativeBinomial"]

_COUNTS = "counts: 0, 1, 2 and so on"
# Beyond this a negative binomial is a Poisson to rounding.
_LOG_DISPERSIONS = (math.log(1e-8), math.log(1e16))
_TABLE_NUMBERS = 1 << 20


def _largest(x: Tensor) -> float:
    return max(part.nan_to_num(0.0).max().item() for part in x.split(chunk_size(x, x.shape[1])))


def _distinct(x: Tensor) -> tuple[Tensor, int, tuple[Tensor, Tensor, Tensor]]:
    """A `Coding`, whose values are the column, code and count of each cell that is in use."""
    codes, counts = x, None
    if (tops := x.amax(0)).max() >= len(x):  # too large to be their own codes
        ordered, order = x.sort(0)
        ranks = torch.constant_pad_nd((ordered.diff(dim=0) > 0).cumsum(0), (0, 0, 1, 0))
        codes, tops = torch.empty_like(ranks).scatter_(0, order, ranks), ranks[-1]
        counts = torch.empty_like(x).scatter_(0, ranks, ordered)
    size = int(tops.max()) + 1
    column, code = (torch.arange(size, device=x.device) <= tops.unsqueeze(1)).nonzero().T
    return codes, size, (column, code, (code if counts is None else counts[code, column]).double())


class Geometric(ExponentialFamily):
    """Independent counts of failures before a first success, which has probability p.

    >>> Geometric(probs=0.5)([0, 2]).exp().detach()
    tensor([0.5000, 0.1250])
    """

    closed_form, conjugate, discrete = ("probs",), "probs", True
    support, torch_class = _COUNTS, torch.distributions.Geometric
    probs, logits = Reading(), Reading("probs")

    def __init__(self, *, probs: Any = None, logits: Any = None, **common: Unpack[Common]) -> None:
        argument = Argument(Probability(), {"probs": probs, "logits": logits})
        if argument.raw is not None and (argument.raw == -torch.inf).any():
            raise ValueError("probs must be positive.")
        super().__init__(common, argument)

    def supports(self, x: Tensor) -> Tensor:
        return is_count(x)

    def natural(self, probs: Tensor) -> tuple[list[Tensor], Tensor]:
        return [logsigmoid(-probs)], -logsigmoid(probs)

    def expected(self, probs: Tensor) -> Tensor:
        return (-probs).exp()

    def curvatures(self, probs: Tensor) -> dict[str, Tensor]:
        return {"probs": (-probs).sigmoid()}

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        return {"probs": -means[0].log()}

    def pseudo_statistics(self, counts: Tensor, rate: Any) -> tuple[Tensor, list[Tensor]]:
        return counts[..., 0], [counts[..., 1]]

    def tails(self, x: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        upper = (x + 1) * logsigmoid(-probs)
        return log1m_exp(upper), upper

    def for_draws(self, probs: Tensor) -> dict[str, Tensor]:
        return {"hazard": softplus(probs)}

    def simulate(self, generator: torch.Generator | None, hazard: Tensor) -> Tensor:
        return draw_like("exponential", hazard, generator).div_(hazard).floor_()

    def embed(self, x: Tensor) -> Tensor:
        return x.log1p()


class NegativeBinomial(Columnwise):
    """Independent counts with variance mean + mean² / dispersion.

    A count is a Poisson whose rate is the mean times a gamma variable, which EM treats as latent.

    >>> round(NegativeBinomial(mean=2.0, dispersion=1.0)(0).exp().item(), 4)
    0.3333
    """

    closed_form, discrete, draws_by_table = ("mean", "dispersion"), True, True
    support, torch_class = _COUNTS, torch.distributions.NegativeBinomial
    cost_per_value = 3000
    mean, log_mean = Reading(), Reading("mean")
    dispersion, log_dispersion = Reading(), Reading("dispersion")

    def __init__(
        self,
        *,
        mean: Any = None,
        log_mean: Any = None,
        dispersion: Any = None,
        log_dispersion: Any = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            common,
            Argument(Rate(), {"mean": mean, "log_mean": log_mean}),
            Argument(Positive(), {"dispersion": dispersion, "log_dispersion": log_dispersion}),
        )

    def supports(self, x: Tensor) -> Tensor:
        return is_count(x)

    def log_pdf(self, x: Tensor, mean: Tensor, dispersion: Tensor) -> Tensor:
        r = dispersion.exp()
        choices = log_rising_ratio(r, x) - log_factorial(x)
        return choices + masked_product(mean, x) + (r + x) * logsigmoid(dispersion - mean)

    def expected(self, mean: Tensor, dispersion: Tensor) -> Tensor:
        return mean.exp()

    def curvatures(self, mean: Tensor, dispersion: Tensor) -> dict[str, Tensor]:
        r, share = dispersion.exp(), (mean - dispersion).sigmoid()
        # The dispersion's has no closed form; this has its limits.
        return {"mean": r * share, "dispersion": share * share * (r / (1 + r)).sqrt() / 2}

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return {"dispersion": _LOG_DISPERSIONS}

    backend = Columnwise.table_backend

    def bind(self, backend: Any, rows: Rows, log_weights: Tensor) -> Fused:
        """Counts repeat, so the formulas are taken once for each distinct one."""
        cells, d = cells_of(self, rows, _distinct), self.n_features
        column, code, x = cells.values
        raws = {name: raw.index_select(-1, column) for name, raw in self.constants().items()}
        logs = x.new_zeros(*self.batch_shape, d, cells.size)
        logs[..., column, code] = self.log_pdf(x, **raws)

        def sums(counts: Tensor) -> Any:
            counts, zeros = counts[..., column, code], x.new_zeros(*self.batch_shape, d)
            terms = counts, counts * x, counts * self._gap(x, **raws)
            return tuple(zeros.index_add(-1, column, term) for term in terms)

        return cells.fuse(backend, logs, log_weights, sums)

    def fused_width(self, rows: Rows) -> float:
        """Large counts may all differ, and the table then has a line for each row."""
        numbers = self.batch_shape.numel() * self.n_features
        largest = rows.remember("largest", lambda: _largest(rows.x))
        return (
            self.n_features if largest * numbers < _TABLE_NUMBERS else 8 * numbers
        ) / KERNEL_CHUNKS

    def plain_statistics(self, rows: Rows, shares: Tensor) -> Any:
        x = self.screened(rows).x
        return self.column_sums(rows, shares, x, self._gap(x, **self.raws()))

    def _gap(self, x: Tensor, mean: Tensor, dispersion: Tensor) -> Tensor:
        """E[g - 1 - log g] for each count's gamma variable g."""
        mean, r = mean.exp(), dispersion.exp()
        excess = (x - mean) / (r + mean)
        log_ratio = excess.log1p().where(excess > -0.5, ((r + x) / (r + mean)).log())
        return excess - log_ratio + digamma_gap(r + x)

    def expected_statistics(self, count: Tensor) -> Any:
        if self.has_modules:
            return ()
        count = count.unsqueeze(-1).expand(*count.shape, self.n_features)
        return count, count * self.slots["mean"](), count * digamma_gap(self.slots["dispersion"]())

    def maximize(self, sums: Any, request: Request) -> None:
        if sums:
            count, total, gap = sums
            dispersion = inverse_digamma_gap(gap / count).log()
            self.update(request, count, mean=(total / count).log(), dispersion=dispersion)

    def guess(self, start: Start, share: Share) -> None:
        count, mean, variance = self.sample_moments(start, share(start.sample))
        dispersion = (mean * mean / (variance - mean).maximum(0.1 * mean)).nan_to_num(1.0)
        # A rare count may be missing from the sample, and a mean of 0 would refuse it.
        self.update(
            start.request, count, mean=(mean + 0.1 / count).log(), dispersion=dispersion.log()
        )

    def tails(self, x: Tensor, mean: Tensor, dispersion: Tensor) -> tuple[Tensor, Tensor]:
        return beta_tails(dispersion.exp(), x + 1, dispersion - mean.clamp_min(-700))

    def simulate(
        self, generator: torch.Generator | None, mean: Tensor, dispersion: Tensor
    ) -> Tensor:
        log_rate = log_gamma_draws(dispersion.exp(), generator) + mean - dispersion
        return poisson_draws(log_rate.exp(), generator)

    def torch_arguments(self, mean: Tensor, dispersion: Tensor) -> dict[str, Any]:
        return {"total_count": dispersion.exp(), "logits": mean - dispersion}

    def embed(self, x: Tensor) -> Tensor:
        return x.log1p()
