"""Proportions."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..draws import log_gamma_draws
from ..hooks import Seen
from ..kernels import OfFractions, OfShares, log_gamma
from ..numerics import finite, holds_at_ends, may_hold
from ..parameters import LONGEST_LOG_STEP, Information, Joint, OfDirichlet, Positive, Slot
from ..special import beta_tails, inverse_digamma
from .arguments import Argument, Common, Reading
from .ends import PowerEnds
from .exponential import LARGEST_CONCENTRATION, ExponentialFamily

__all__ = ["Beta", "Dirichlet"]

_LIMITS = (-math.log(LARGEST_CONCENTRATION), math.log(LARGEST_CONCENTRATION))
_NEWTON_STEPS = 16


def _log_beta(a: Tensor) -> Tensor:
    return log_gamma(a).sum(-1) - log_gamma(a.sum(-1))


def _mean_logs(a: Tensor) -> Tensor:
    return a.digamma() - a.sum(-1, True).digamma()


def _solve(mean_logs: Tensor) -> Tensor:
    """The concentrations on the last axis whose `_mean_logs` these are, by Newton's method."""
    half, gap = (mean_logs.shape[-1] - 1) / 2, -mean_logs.logsumexp(-1, True)
    least = gap.clamp_min(half / LARGEST_CONCENTRATION)
    mean_logs = mean_logs + gap - least
    a = inverse_digamma((half / least + 0.5).digamma() + mean_logs)
    for _ in range(_NEWTON_STEPS):
        step = OfDirichlet(a, torch.ones_like(gap)).step(a * (mean_logs - _mean_logs(a)))
        a = a * finite(step).exp()
        if not may_hold(step.abs() > 1e-7):
            break
    return a


class Dirichlet(PowerEnds, ExponentialFamily):
    """Positive proportions that sum to 1. `concentration` is `(*batch_shape, n_features)`.

    >>> Dirichlet(concentration=[1.0, 1.0, 1.0])([0.2, 0.3, 0.5]).exp().detach()
    tensor(2.)
    """

    closed_form, joint, safe, scorer = ("concentration",), True, 1.0, OfShares
    support = (
        "rows of positive values that sum to 1, with zeros where a concentration is frozen at 1"
    )
    torch_class, shapes = torch.distributions.Dirichlet, ((0.0, "concentration"),)
    sharpness: ClassVar = {"concentration": 0.5}
    concentration, log_concentration = Reading(), Reading("concentration")

    def __init__(
        self, *, concentration: Any = None, log_concentration: Any = None, **common: Unpack[Common]
    ) -> None:
        forms = {"concentration": concentration, "log_concentration": log_concentration}
        super().__init__(common, Argument(Positive(), forms))

    def supports_entries(self, x: Tensor) -> Tensor:
        return x > 0

    def supports(self, x: Tensor) -> Tensor:
        whole = (x.sum(-1, True) - 1).abs() <= 0.011
        return whole if holds_at_ends(self.supports_entries, x) else whole & (x > 0).all(-1, True)

    def natural(self, concentration: Tensor) -> tuple[list[Tensor], Tensor]:
        return [concentration.expm1()], _log_beta(concentration.exp()).unsqueeze(-1)

    def expected(self, concentration: Tensor) -> Tensor:
        return concentration.softmax(-1)

    def expected_terms(self, concentration: Tensor) -> list[Tensor]:
        return [_mean_logs(concentration.exp())]

    def curvatures(self, concentration: Tensor) -> dict[str, Tensor]:
        a = concentration.exp()
        return {"concentration": a * a * (a.polygamma(1) - a.sum(-1, True).polygamma(1))}

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        if self.has_modules:
            return super().information(count, seen)
        slot = self.slots["concentration"]
        return {slot: OfDirichlet(slot(), count.unsqueeze(-1))}

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return {"concentration": _LIMITS}

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        return {"concentration": _solve(means[0]).log()}

    def simulate(self, generator: torch.Generator | None, concentration: Tensor) -> Tensor:
        return self.positive(log_gamma_draws(concentration.exp(), generator).softmax(-1))

    def embed(self, x: Tensor) -> Tensor:
        return x.sqrt()


def _paired(concentration1: Tensor, concentration0: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(concentration1, concentration0), -1).exp()


class Beta(PowerEnds, ExponentialFamily):
    """Independent values between 0 and 1, with mean concentration1 / (the sum of the two).

    >>> Beta(concentration1=2.0, concentration0=1.0)([0.25, 1.5]).exp().detach()
    tensor([0.5000, 0.0000])
    """

    closed_form, safe, n_terms = ("concentration1", "concentration0"), 0.5, 2
    support = (
        "values strictly between 0 and 1, or at an end whose concentration is frozen at 1: "
        "otherwise model the ends with a PointMass beside it"
    )
    interval, shapes = (0.0, 1.0), ((0.0, "concentration1"), (1.0, "concentration0"))
    torch_class, scorer = torch.distributions.Beta, OfFractions
    sharpness: ClassVar = {"concentration1": 0.25, "concentration0": 0.25}
    concentration1, log_concentration1 = Reading(), Reading("concentration1")
    concentration0, log_concentration0 = Reading(), Reading("concentration0")

    def __init__(
        self,
        *,
        concentration1: Any = None,
        log_concentration1: Any = None,
        concentration0: Any = None,
        log_concentration0: Any = None,
        **common: Unpack[Common],
    ) -> None:
        ones = {"concentration1": concentration1, "log_concentration1": log_concentration1}
        zeros = {"concentration0": concentration0, "log_concentration0": log_concentration0}
        super().__init__(common, Argument(Positive(), ones), Argument(Positive(), zeros))

    def supports(self, x: Tensor) -> Tensor:
        return (x > 0) & (x < 1)

    def natural(self, **raws: Tensor) -> tuple[list[Tensor], Tensor]:
        a = _paired(**raws)
        return list((a - 1).unbind(-1)), _log_beta(a)

    def expected(self, concentration1: Tensor, concentration0: Tensor) -> Tensor:
        return (concentration1 - concentration0).sigmoid()

    def expected_terms(self, **raws: Tensor) -> list[Tensor]:
        return list(_mean_logs(_paired(**raws)).unbind(-1))

    def _fisher(self, **raws: Tensor) -> Tensor:
        a = _paired(**raws)
        shared = a.sum(-1).polygamma(1)[..., None, None]
        return (a.polygamma(1).diag_embed() - shared) * a[..., None] * a[..., None, :]

    def curvatures(self, **raws: Tensor) -> dict[str, Tensor]:
        return dict(zip(raws, self._fisher(**raws).diagonal(dim1=-2, dim2=-1).unbind(-1)))

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        if self.has_modules:
            return super().information(count, seen)
        slots, matrix = self.slots.values(), self._fisher(**self.constants())
        joint: Any = Joint(
            dict.fromkeys(slots, 1),
            matrix.shape[:-2],
            matrix,
            count[..., None, None],
            LONGEST_LOG_STEP,
        )
        return dict.fromkeys(slots, joint)

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return dict.fromkeys(self.closed_form, _LIMITS)

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        if not held:
            return dict(zip(self.closed_form, _solve(torch.stack(means, -1)).log().unbind(-1)))
        free = self.closed_form[0] in held
        b, target = held[self.closed_form[not free]].exp(), means[free]
        # The log of ψ(a + b) - ψ(a) is nearly linear in log a.
        a = b.minimum(torch.ones_like(b)) / -target
        for _ in range(_NEWTON_STEPS):
            gap = (a + b).digamma() - a.digamma()
            slope = a * (a.polygamma(1) - (a + b).polygamma(1)) / gap
            a = (a * finite((gap / -target).log() / slope).clamp(-3, 3).exp()).clamp_max(
                LARGEST_CONCENTRATION
            )
        return {self.closed_form[free]: a.log()}

    def tails(
        self, x: Tensor, concentration1: Tensor, concentration0: Tensor
    ) -> tuple[Tensor, Tensor]:
        return beta_tails(concentration1.exp(), concentration0.exp(), x.logit())

    def simulate(self, generator: torch.Generator | None, **raws: Tensor) -> Tensor:
        draws = log_gamma_draws(_paired(**raws), generator).softmax(-1)[..., 0]
        return self.positive(draws).clamp_max(1 - torch.finfo(self.dtype).eps / 2)

    def embed(self, x: Tensor) -> Tensor:
        return x.sqrt().asin()
