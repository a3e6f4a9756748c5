"""Positive values: waiting times and lifetimes."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from ..data import Rows
from ..derived import derived
from ..draws import draw_like, log_gamma_draws
from ..hooks import Seen, Share, Start
from ..kernels import Fused, Gumbels, OfLogs, log_gamma
from ..numerics import all_finite
from ..parameters import LONGEST_LOG_STEP, Information, Joint, Positive, Slot
from ..special import gamma_tails, inverse_digamma, inverse_digamma_gap, log1m_exp
from .arguments import Argument, Common, Reading
from .columnwise import Columnwise
from .ends import PowerEnds
from .exponential import LARGEST_CONCENTRATION, ExponentialFamily, units

__all__ = ["Exponential", "Gamma", "Weibull"]

_CEILING = math.log(LARGEST_CONCENTRATION)
_POSITIVE = (
    "positive values, or zeros too if its concentration is frozen at 1: otherwise model zeros "
    "with a PointMass beside it"
)


def _is_positive(x: Tensor) -> Tensor:
    return (x > 0) & (x < torch.inf)


class Exponential(ExponentialFamily):
    """Independent waiting times with mean 1 / rate.

    >>> Exponential(rate=2.0)([0.0, -1.0]).exp().detach()
    tensor([2., 0.])
    """

    closed_form, conjugate, safe = ("rate",), "rate", 1.0
    support, torch_class = "values of at least 0", torch.distributions.Exponential
    interval = (0.0, math.inf)
    sharpness: ClassVar = {"rate": 1.0}
    rate, log_rate = Reading(), Reading("rate")

    def __init__(self, *, rate: Any = None, log_rate: Any = None, **common: Unpack[Common]) -> None:
        super().__init__(common, Argument(Positive(), {"rate": rate, "log_rate": log_rate}))

    def supports(self, x: Tensor) -> Tensor:
        return (x >= 0) & (x < torch.inf)

    def natural(self, rate: Tensor) -> tuple[list[Tensor], Tensor]:
        return [-rate.exp()], -rate

    def expected(self, rate: Tensor) -> Tensor:
        return (-rate).exp()

    def curvatures(self, rate: Tensor) -> dict[str, Tensor]:
        return {"rate": torch.ones_like(rate)}

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return {"rate": (-700.0, _CEILING - units(spread))}

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        return {"rate": -means[0].log()}

    def pseudo_statistics(self, counts: Tensor, rate: Any) -> tuple[Tensor, list[Tensor]]:
        return counts, [rate]

    def tails(self, x: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        upper = -rate.exp() * x
        return log1m_exp(upper).where(x > 0, -torch.inf), upper

    def simulate(self, generator: torch.Generator | None, rate: Tensor) -> Tensor:
        return draw_like("exponential", rate, generator) * (-rate).exp()

    def embed(self, x: Tensor) -> Tensor:
        return x ** (1 / 3)  # nearly normal


class Gamma(PowerEnds, ExponentialFamily):
    """Independent positive values with mean a / b.

    log p(x) = Σⱼ (aⱼ - 1) log xⱼ - bⱼ xⱼ + aⱼ log bⱼ - log Γ(aⱼ), for concentration a and rate b.

    >>> round(Gamma(concentration=2.0, rate=1.0)(1.0).item(), 4)
    -1.0
    """

    closed_form, safe, n_terms, scorer = ("concentration", "rate"), 1.0, 2, OfLogs
    support, torch_class = _POSITIVE, torch.distributions.Gamma
    interval, shapes = (0.0, math.inf), ((0.0, "concentration"),)
    sharpness: ClassVar = {"concentration": 0.5}
    concentration, log_concentration = Reading(), Reading("concentration")
    rate, log_rate = Reading(), Reading("rate")

    def __init__(
        self,
        *,
        concentration: Any = None,
        log_concentration: Any = None,
        rate: Any = None,
        log_rate: Any = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            common,
            Argument(
                Positive(), {"concentration": concentration, "log_concentration": log_concentration}
            ),
            Argument(Positive(), {"rate": rate, "log_rate": log_rate}),
        )

    def supports(self, x: Tensor) -> Tensor:
        return _is_positive(x)

    def natural(self, concentration: Tensor, rate: Tensor) -> tuple[list[Tensor], Tensor]:
        a = concentration.exp()
        return [a - 1, -rate.exp()], log_gamma(a) - a * rate

    def expected(self, concentration: Tensor, rate: Tensor) -> Tensor:
        return (concentration - rate).exp()

    def expected_terms(self, concentration: Tensor, rate: Tensor) -> list[Tensor]:
        return [concentration.exp().digamma() - rate, self.expected(concentration, rate)]

    def curvatures(self, concentration: Tensor, rate: Tensor) -> dict[str, Tensor]:
        a = concentration.exp()
        return {"concentration": a * a * a.polygamma(1), "rate": a}

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        if self.has_modules:
            return super().information(count, seen)
        own, a = self.curvatures(**self.constants()).values()
        matrix = torch.stack([own, -a, -a, a], -1).unflatten(-1, (2, 2))
        slots = self.slots.values()
        joint: Any = Joint(
            dict.fromkeys(slots, 1), a.shape, matrix, count[..., None, None], LONGEST_LOG_STEP
        )
        return dict.fromkeys(slots, joint)

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return {"concentration": (-_CEILING, _CEILING)}

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        mean_log, log_mean = means[0], means[1].log()
        if "concentration" in held:
            return {"rate": held["concentration"] - log_mean}
        if "rate" in held:
            return {"concentration": inverse_digamma(mean_log + held["rate"]).log()}
        gap = (log_mean - mean_log).clamp_min(0.5 / LARGEST_CONCENTRATION)
        shape = inverse_digamma_gap(gap).log().clamp_max(_CEILING)
        return {"concentration": shape, "rate": shape - log_mean}

    def tails(self, x: Tensor, concentration: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        return gamma_tails(concentration.exp(), x.log() + rate)

    def simulate(
        self, generator: torch.Generator | None, concentration: Tensor, rate: Tensor
    ) -> Tensor:
        return self.positive((log_gamma_draws(concentration.exp(), generator) - rate).exp())

    def embed(self, x: Tensor) -> Tensor:
        return x.log()


class Weibull(PowerEnds):
    """Independent lifetimes with P(X > x) = exp(-(x / scale)^concentration). Fitted by gradient.

    >>> round(Weibull(scale=1.0, concentration=2.0)(1.0).exp().item(), 4)
    0.7358
    """

    safe, support, torch_class = 1.0, _POSITIVE, torch.distributions.Weibull
    interval, shapes = (0.0, math.inf), ((0.0, "concentration"),)
    sharpness: ClassVar = {"concentration": 1.0}
    scale, log_scale = Reading(), Reading("scale")
    concentration, log_concentration = Reading(), Reading("concentration")

    def __init__(
        self,
        *,
        scale: Any = None,
        log_scale: Any = None,
        concentration: Any = None,
        log_concentration: Any = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            common,
            Argument(Positive(), {"scale": scale, "log_scale": log_scale}),
            Argument(
                Positive(), {"concentration": concentration, "log_concentration": log_concentration}
            ),
        )

    def supports(self, x: Tensor) -> Tensor:
        return _is_positive(x)

    @staticmethod
    def _log_hazard(logs: Tensor, scale: Tensor, concentration: Tensor) -> Tensor:
        return concentration.exp() * (logs - scale)

    def log_pdf(self, x: Tensor, scale: Tensor, concentration: Tensor) -> Tensor:
        logs = x.log()
        return concentration - logs + Gumbels.f(self._log_hazard(logs, scale, concentration))

    backend = Columnwise.gapless_backend

    def bind(self, backend: Any, rows: Rows, log_weights: Tensor) -> Fused | None:
        if self.needs_limits(rows):
            return None

        def of_logs() -> tuple[Tensor, Tensor]:
            x, _, verdict = self.screen(rows.x, False)
            logs = x.double().log()  # a large concentration would magnify float32's rounding
            return logs, -logs.sum(-1) if verdict is None else verdict - logs.sum(-1)

        logs, base = rows.remember((self.token, "logs"), of_logs)
        return Fused(backend, logs, self._gumbels(log_weights), base)

    @derived
    def _gumbels(self, log_weights: Tensor) -> Gumbels:
        scale, concentration = self.constants().values()
        return Gumbels(scale, concentration.exp(), log_weights + concentration.sum(-1))

    def fused_width(self, rows: Rows) -> float:
        return self.n_features / 8

    def log_density(self, rows: Rows) -> Tensor:
        """The kernel rounds a far component's score to -inf, which only a mixture's sum hides."""
        if (fused := self.fuse(rows)) and all_finite(scores := fused.scores()):
            return scores
        parts = [self.plain_density(own) for own in rows.chunks(self.plain_width(rows))]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def tails(self, x: Tensor, scale: Tensor, concentration: Tensor) -> tuple[Tensor, Tensor]:
        z = self._log_hazard(x.log(), scale, concentration).clamp_max(300)
        return log1m_exp(-z.exp()).where(z > -40, z), -z.exp()

    def expected(self, scale: Tensor, concentration: Tensor) -> Tensor:
        return (scale + (1 + (-concentration).exp()).lgamma()).exp()

    def curvatures(self, scale: Tensor, concentration: Tensor) -> dict[str, Tensor]:
        own = math.pi**2 / 6 + (1 - np.euler_gamma) ** 2
        return {
            "scale": (2 * concentration).exp(),
            "concentration": torch.full_like(concentration, own),
        }

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return {"concentration": (-_CEILING / 2, _CEILING / 2)}

    def guess(self, start: Start, share: Share) -> None:
        count, mean, variance = self.sample_moments(start, share(start.sample), torch.log)
        shape = math.pi / (6 * variance).sqrt()
        self.update(
            start.request, count, scale=mean + np.euler_gamma / shape, concentration=shape.log()
        )

    def simulate(
        self, generator: torch.Generator | None, scale: Tensor, concentration: Tensor
    ) -> Tensor:
        waits = draw_like("exponential", scale, generator)
        return self.positive((scale + waits.log() * (-concentration).exp()).exp())

    def embed(self, x: Tensor) -> Tensor:
        return x.log()
