"""Counts that vary more than a Poisson's."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus
from typing_extensions import Unpack

from ..data import Rows
from ..hooks import Request, Share, Start
from ..numerics import masked_product
from ..parameters import Positive, Probability, Rate
from ..special import beta_tails, digamma_gap, inverse_digamma_gap, log1m_exp, log_rising_ratio
from .arguments import Argument, Common, Reading
from .columnwise import Columnwise, is_count
from .exponential import ExponentialFamily
from .gamma import log_gamma_draws

__all__ = ["Geometric", "NegativeBinomial"]

_COUNTS = "counts: 0, 1, 2 and so on"
# Beyond this a negative binomial is a Poisson to rounding.
_LOG_DISPERSIONS = (math.log(1e-8), math.log(1e16))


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

    def simulate(self, generator: torch.Generator | None, probs: Tensor) -> Tensor:
        return (torch.empty_like(probs).exponential_(generator=generator) / softplus(probs)).floor()

    def embed(self, x: Tensor) -> Tensor:
        return x.log1p()


class NegativeBinomial(Columnwise):
    """Independent counts with variance mean + mean² / dispersion.

    A count is a Poisson whose rate is the mean times a gamma variable, which EM treats as latent.

    >>> round(NegativeBinomial(mean=2.0, dispersion=1.0)(0).exp().item(), 4)
    0.3333
    """

    closed_form, discrete = ("mean", "dispersion"), True
    support, torch_class = _COUNTS, torch.distributions.NegativeBinomial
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
        choices = log_rising_ratio(r, x) - (x + 1).lgamma()
        return choices + masked_product(mean, x) + (r + x) * logsigmoid(dispersion - mean)

    def expected(self, mean: Tensor, dispersion: Tensor) -> Tensor:
        return mean.exp()

    def curvatures(self, mean: Tensor, dispersion: Tensor) -> dict[str, Tensor]:
        r, share = dispersion.exp(), (mean - dispersion).sigmoid()
        # The dispersion's has no closed form; this has its limits.
        return {"mean": r * share, "dispersion": share * share * (r / (1 + r)).sqrt() / 2}

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return {"dispersion": _LOG_DISPERSIONS}

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        if self.predictors():
            return ()
        x, raws = self.screened(rows).x, self.raws()
        mean, r = raws["mean"].exp(), raws["dispersion"].exp()
        excess = (x - mean) / (r + mean)
        log_ratio = excess.log1p().where(excess > -0.5, ((r + x) / (r + mean)).log())
        return self.column_sums(rows, shares, x, excess - log_ratio + digamma_gap(r + x))

    def expected_statistics(self, count: Tensor) -> Any:
        if self.predictors():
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
        return torch.poisson(log_rate.exp(), generator)

    def torch_arguments(self, mean: Tensor, dispersion: Tensor) -> dict[str, Any]:
        return {"total_count": dispersion.exp(), "logits": mean - dispersion}

    def embed(self, x: Tensor) -> Tensor:
        return x.log1p()
