"""Independent counts."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..draws import poisson_draws
from ..parameters import Rate
from ..special import gamma_tails, log_factorial
from .arguments import Argument, Common, Reading
from .columnwise import is_count
from .exponential import ExponentialFamily

__all__ = ["Poisson"]


class Poisson(ExponentialFamily):
    """Independent counts with mean λ.

    log p(x) = Σⱼ xⱼ log λⱼ - λⱼ - log xⱼ!

    `rate` or `log_rate` is `(*batch_shape, n_features)`.

    >>> round(Poisson(rate=1e7)(1e7).item(), 5)
    -8.97799
    """

    closed_form, conjugate, discrete = ("rate",), "rate", True
    support, torch_class = "counts: 0, 1, 2 and so on", torch.distributions.Poisson
    draws_by_table = True
    rate, log_rate = Reading(), Reading("rate")

    def __init__(self, *, rate: Any = None, log_rate: Any = None, **common: Unpack[Common]) -> None:
        super().__init__(common, Argument(Rate(), {"rate": rate, "log_rate": log_rate}))

    def supports(self, x: Tensor) -> Tensor:
        return is_count(x)

    def log_base(self, x: Tensor) -> Tensor:
        return -log_factorial(x)

    def natural(self, rate: Tensor) -> tuple[list[Tensor], Tensor]:
        return [rate], rate.exp()

    def expected(self, rate: Tensor) -> Tensor:
        return rate.exp()

    def curvatures(self, rate: Tensor) -> dict[str, Tensor]:
        return {"rate": rate.exp()}

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        return {"rate": means[0].log()}

    def pseudo_statistics(self, counts: Tensor, rate: Any) -> tuple[Tensor, list[Tensor]]:
        return rate, [counts]

    def tails(self, x: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        return gamma_tails(x + 1, rate.clamp_min(-700))[::-1]

    def for_draws(self, rate: Tensor) -> dict[str, Tensor]:
        return {"mean": rate.exp()}

    def simulate(self, generator: torch.Generator | None, mean: Tensor) -> Tensor:
        return poisson_draws(mean, generator)

    def embed(self, x: Tensor) -> Tensor:
        return x.sqrt()  # equal variance at every rate
