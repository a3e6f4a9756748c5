"""Whether a point is a regular maximum, at which standard errors mean something."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..fitting.stopping import default_tolerance
from .boundary import destination
from .likelihood import Derivatives, Likelihood

__all__ = ["MEANINGS", "Verdict", "judge", "limits_of", "restricted"]

# From best to worst.
MEANINGS = {
    "maximum": "",
    "boundary": "Some values are on the boundary, and have no standard errors; "
    "the others' treat them as known.",
    "not_converged": "The score is not zero, so this is no maximum. "
    "Fit the model to this data first.",
    "saddle": "This is a saddle point, not a maximum. Fit again with restarts=.",
    "not_identifiable": "The model is not identifiable: other values give the same "
    "likelihood. Freeze some, or drop components or covariates.",
    "no_maximum": "No maximum exists: the likelihood rises for ever, as when covariates "
    "separate the classes. Add a prior.",
}
# Of the information with a unit diagonal: an eigenvalue worth a closer look, and one that is 0.
_WEAK, _SINGULAR = 1e-4, 1e-11
# Of a Newton step in logarithms and logits.
_SHORT = 0.1


@dataclass
class Verdict:
    """Each model's index into `MEANINGS`, and the coordinates that are inside the boundary."""

    codes: Tensor
    interior: Tensor


def restricted(matrix: Tensor, active: Tensor) -> Tensor:
    """With the identity in the other rows and columns."""
    return matrix.where(
        active.unsqueeze(-1) & active.unsqueeze(-2), (~active).diag_embed().to(matrix)
    )


def _spectrum(
    likelihood: Likelihood, score: Tensor, information: Tensor, active: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The eigenvalues in equal units, the eigenvectors in the chart's, and the score along them."""
    information = restricted(information, active).nan_to_num(0.0, 0.0, 0.0)
    diagonal = information.diagonal(dim1=1, dim2=2).abs()
    units = (
        diagonal.where(~likelihood.chart.logarithmic, diagonal.clamp_min(1))
        .clamp_min(1e-300)
        .rsqrt()
    )
    values, vectors = torch.linalg.eigh(information * units.unsqueeze(-1) * units.unsqueeze(-2))
    vectors = vectors * (units * active).unsqueeze(-1)
    return values, vectors, (score.where(active, 0.0).unsqueeze(1) @ vectors)[:, 0]


def _newton(values: Tensor, vectors: Tensor, along: Tensor, least: float) -> Tensor:
    return (vectors @ (along / values).where(values > least, 0.0).unsqueeze(-1))[..., 0]


def _least_eigenvalue(
    likelihood: Likelihood, spectrum: tuple[Tensor, ...], active: Tensor, steps: int
) -> Tensor:
    """After Newton steps in the firm directions, since any score that is left bends a flat one."""

    def there() -> Tensor:
        found = likelihood.derivatives()
        return _least_eigenvalue(
            likelihood,
            _spectrum(likelihood, found.score, found.observed, active),
            active,
            steps - 1,
        )

    values, vectors, along = spectrum
    if not steps or (values[:, 0] > _WEAK).all():
        return values[:, 0]
    return likelihood.chart.at(_newton(values, vectors, along, _WEAK), there)


def _is_settled(likelihood: Likelihood, score: Tensor, information: Tensor, slack: float) -> bool:
    """Whether Newton's step is short. On the way to a limit it is about 1, however far along."""
    chart = likelihood.chart
    values, vectors, along = _spectrum(likelihood, score, information, chart.active)
    step = _newton(values.abs(), vectors, along, _SINGULAR)
    length = (step * (chart.logarithmic | chart.regresses)).norm(dim=1)
    return bool(((length < _SHORT) & ((step * score).sum(1) / 2 < slack)).all())


def _slack(likelihood: Likelihood) -> float:
    return max(0.05, 2 * default_tolerance(likelihood.problem))


def _curvature(likelihood: Likelihood, found: Derivatives) -> Tensor:
    return found.observed if likelihood.smooth else found.outer_product


def limits_of(likelihood: Likelihood, found: Derivatives) -> tuple[Tensor, Tensor]:
    """The `destination` of the present point."""
    information = _curvature(likelihood, found)
    settled = _is_settled(likelihood, found.score, information, _slack(likelihood))
    return destination(likelihood, information, settled)


def judge(
    likelihood: Likelihood, found: Derivatives, limited: Tensor, unbounded: Tensor
) -> Verdict:
    """`limited` and `unbounded` are from `limits_of`."""
    chart, slack, information = likelihood.chart, _slack(likelihood), _curvature(likelihood, found)
    interior = chart.active & ~limited
    spectrum = values, _, along = _spectrum(likelihood, found.score, information, interior)
    gain = (along.square() / values.abs()).where(values.abs() > _SINGULAR, 0.0)
    firm_gain = gain.where(values.abs() > _WEAK, 0.0).sum(1) / 2
    climbing = firm_gain > (slack if likelihood.smooth else 1.0)
    least = _least_eigenvalue(
        likelihood, spectrum, interior, 3 * (likelihood.smooth and not climbing.all())
    )
    bounded = (interior != chart.active).any(1) | chart.at_edge.any(1)
    conditions = {
        "boundary": bounded,
        "not_converged": (gain.sum(1) / 2 > slack) & likelihood.smooth,
        "not_identifiable": least.abs() <= _SINGULAR,
        "saddle": least < -_SINGULAR,
    }
    codes, order = torch.zeros_like(least, dtype=torch.long), list(MEANINGS)
    for name, holds in [
        *conditions.items(),
        ("not_converged", climbing),
        ("no_maximum", unbounded),
    ]:
        codes.masked_fill_(holds, order.index(name))
    return Verdict(codes, interior)
