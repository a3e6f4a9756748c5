"""Angles and unit vectors."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..data import Rows
from ..draws import draw_like, log_gamma_draws
from ..kernels import OfAngles
from ..numerics import finite, may_hold
from ..parameters import Angle, Direction, Positive
from ..special import sphere_integrals
from .arguments import Argument, Common, Reading
from .base import average
from .exponential import LARGEST_CONCENTRATION, ExponentialFamily

__all__ = ["VonMises", "VonMisesFisher"]

_LEAST_CONCENTRATION = 1e-8
_UNIT = Direction()


def _resultant(concentration: Tensor, d: int) -> Tensor:
    """The length of the mean vector."""
    if d == 2:
        return torch.special.i1e(concentration) / torch.special.i0e(concentration)
    small = concentration < 1e-4 * d
    return (concentration / d).where(small, 1 - sphere_integrals(concentration, d)[1])


def _concentration(resultant: Tensor, d: int) -> Tensor:
    """The log of `_resultant`'s inverse, by Newton's method from Banerjee's approximation."""
    r = resultant.clamp(_LEAST_CONCENTRATION / d, 1 - 0.5 / LARGEST_CONCENTRATION)
    kappa = r * (d - r * r) / (1 - r * r)
    for _ in range(5):
        _, versine, variance = sphere_integrals(kappa, d)
        step = finite((versine - (1 - r)) / (kappa * variance)).masked_fill(r < 1e-4, 0.0)
        kappa = kappa * step.exp()
        if not may_hold(step.abs() > 1e-7):
            break
    return kappa.log()


def _versines(concentration: Tensor, d: int, generator: torch.Generator | None) -> Tensor:
    """Draws of 1 - cos θ from the mean direction, by Wood's rejection sampler."""
    draws, m = torch.empty_like(concentration).flatten(), d - 1
    waiting = torch.arange(len(draws), device=draws.device)
    while len(waiting):
        kappa = concentration.flatten()[waiting]
        b = m / (2 * kappa + (4 * kappa * kappa + m * m).sqrt())
        z, rest = log_gamma_draws(kappa.new_full((2, len(kappa)), m / 2), generator).softmax(0)
        versine, peak = 2 * b * z / (rest + b * z), 2 * b / (1 + b)
        ratio = (peak + versine - peak * versine) / (peak * (2 - peak))
        draws[waiting] = versine
        waits = draw_like("exponential", kappa, generator)
        waiting = waiting[kappa * (peak - versine) + m * ratio.log() < -waits]
    return draws.view_as(concentration)


class _Directional(ExponentialFamily):
    closed_form = ("loc", "concentration")
    sharpness: ClassVar = {"concentration": 0.5}
    loc, concentration, log_concentration = Reading(), Reading(), Reading("concentration")

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        largest = LARGEST_CONCENTRATION * (self.n_features - 1 if self.joint else 1)
        return {"concentration": (math.log(_LEAST_CONCENTRATION), math.log(largest))}

    def curvatures(self, loc: Tensor, concentration: Tensor) -> dict[str, Tensor]:
        kappa, d = concentration.exp(), self.n_features if self.joint else 2
        length = loc.square().sum(-1, True) if self.joint else 1.0
        return {
            "loc": kappa * _resultant(kappa, d) / length,
            "concentration": kappa * kappa * sphere_integrals(kappa, d)[2],
        }


class VonMises(_Directional):
    """Independent angles in radians, with p(x) ∝ exp(concentration cos(x - loc)).

    >>> round(VonMises(loc=0.0, concentration=1e6)(0.0).item(), 5)
    5.98882
    """

    n_terms, scorer, torch_class = 2, OfAngles, torch.distributions.VonMises

    def __init__(
        self,
        *,
        loc: Any = None,
        concentration: Any = None,
        log_concentration: Any = None,
        **common: Unpack[Common],
    ) -> None:
        forms = {"concentration": concentration, "log_concentration": log_concentration}
        super().__init__(common, Argument(Angle(), {"loc": loc}), Argument(Positive(), forms))

    def natural(self, loc: Tensor, concentration: Tensor) -> tuple[list[Tensor], Tensor]:
        kappa = concentration.exp()
        partition = kappa + (2 * math.pi * torch.special.i0e(kappa)).log()
        return [kappa * loc.cos(), kappa * loc.sin()], partition

    def expected(self, loc: Tensor, concentration: Tensor) -> Tensor:
        return loc

    def expected_terms(self, loc: Tensor, concentration: Tensor) -> list[Tensor]:
        length = _resultant(concentration.exp(), 2)
        return [length * term for term in self.terms(loc)]

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        loc = self.slots["loc"].read()
        if "loc" not in held:  # the nearest turn, so that a step is short
            loc = loc + Angle().to_value(torch.atan2(means[1], means[0]) - loc)
        resultant = means[0] * loc.cos() + means[1] * loc.sin()
        return {"loc": loc, "concentration": _concentration(resultant, 2)}

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        """The circular mean."""
        cosine, sine = (
            average(term, shares, axes) for term in self.expected_terms(**self.raws(rows.given))
        )
        return torch.atan2(sine, cosine)

    def simulate(
        self, generator: torch.Generator | None, loc: Tensor, concentration: Tensor
    ) -> Tensor:
        angle = 2 * (_versines(concentration.exp(), 2, generator) / 2).sqrt().asin()
        return Angle().to_value(loc + angle.copysign(draw_like("normal", loc, generator)))

    def embed(self, x: Tensor) -> Tensor:
        return torch.cat(self.terms(x), -1)


class VonMisesFisher(_Directional):
    """Unit vectors, with p(x) ∝ exp(concentration loc · x) by area on the sphere.

    `loc` is `(*batch_shape, n_features)`, and `concentration` is `(*batch_shape,)`.

    >>> round(VonMisesFisher(loc=[0.0, 0.0, 1.0], concentration=2.0)([1.0, 0.0, 0.0]).item(), 4)
    -3.1262
    """

    joint, safe, scalars = True, 1.0, ("concentration",)
    support = "rows of unit length: divide each by its norm"

    def __init__(
        self,
        *,
        loc: Any = None,
        concentration: Any = None,
        log_concentration: Any = None,
        **common: Unpack[Common],
    ) -> None:
        forms = {"concentration": concentration, "log_concentration": log_concentration}
        super().__init__(
            common, Argument(_UNIT, {"loc": loc}), Argument(Positive(), forms, scalar=True)
        )

    def supports(self, x: Tensor) -> Tensor:
        return (torch.linalg.vector_norm(x, dim=-1, keepdim=True) - 1).abs() <= 0.011

    def terms(self, x: Tensor) -> list[Tensor]:
        return [_UNIT.to_value(x)]  # rounded vectors are put back on the sphere

    def natural(self, loc: Tensor, concentration: Tensor) -> tuple[list[Tensor], Tensor]:
        kappa = concentration.exp()
        return [kappa * _UNIT.to_value(loc)], kappa + sphere_integrals(kappa, self.n_features)[0]

    def expected(self, loc: Tensor, concentration: Tensor) -> Tensor:
        return _resultant(concentration.exp(), self.n_features) * _UNIT.to_value(loc)

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        loc = self.slots["loc"]()
        if "loc" not in held:
            loc = _UNIT.to_value(means[0]).where(means[0].any(-1, True), loc)
        resultant = (means[0] * loc).sum(-1, True)
        return {"loc": loc, "concentration": _concentration(resultant, self.n_features)}

    def simulate(
        self, generator: torch.Generator | None, loc: Tensor, concentration: Tensor
    ) -> Tensor:
        loc, versine = (
            _UNIT.to_value(loc),
            _versines(concentration.exp(), self.n_features, generator),
        )
        noise = draw_like("normal", loc, generator)
        tangent = _UNIT.to_value(noise - (noise * loc).sum(-1, True) * loc)
        return (1 - versine) * loc + (versine * (2 - versine)).clamp_min(0).sqrt() * tangent
