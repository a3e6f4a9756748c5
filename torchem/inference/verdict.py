"""Whether a point is a regular maximum, at which standard errors mean something."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..fitting.stopping import default_tolerance
from .likelihood import Derivatives, Likelihood

__all__ = ["MEANINGS", "Verdict", "judge", "restricted"]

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
# Information below this on a log scale leaves a value uncertain by a factor of a hundred.
_VAGUE = 0.05
_FAR, _NO_LOSS = 25.0, 0.01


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


def _interior(likelihood: Likelihood, information: Tensor) -> Tensor:
    """A value is on the boundary at a limit, or if it can go far one way, only, at no loss."""
    chart, here = likelihood.chart, likelihood.value()
    limited = {slot: torch.zeros_like(slot.raw, dtype=torch.bool) for slot in chart.slots.values()}
    for slot, (low, high) in likelihood.model.bounds(likelihood.data.spread).items():
        if slot in limited:
            limited[slot] = (slot.raw < low + 0.05) | (slot.raw > high - 0.05)
    interior = chart.active & ~chart.join(limited.values())[:, chart.columns]
    vague = interior & chart.logarithmic & (information.diagonal(dim1=1, dim2=2).abs() < _VAGUE)
    raws = chart.join(chart.parameters)[:, chart.columns].detach()
    for column in vague.any(0).nonzero()[:, 0].tolist():
        step = torch.zeros_like(information[:, 0])
        step[:, column] = (_FAR + 2 * raws[:, column].abs()) * vague[:, column]
        up, down = (chart.at(way * step, likelihood.value) > here - _NO_LOSS for way in (1, -1))
        interior[:, column] &= ~(vague[:, column] & (up != down))
    return interior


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


def _unbounded(likelihood: Likelihood, information: Tensor) -> Tensor:
    """Whether a regression on a log scale can change its outputs vastly at no cost."""
    chart, result = likelihood.chart, torch.zeros_like(information[:, 0, 0], dtype=torch.bool)
    for predictor in (
        one for family in likelihood.model.families() for one in family.predictors().values()
    ):
        if not predictor.linear or predictor.constraint.longest_step == torch.inf:
            continue
        own = (
            chart.join(
                torch.full_like(s.raw, s in predictor.weights.values())
                for s in chart.slots.values()
            )[:, chart.columns]
            > 0
        )
        with torch.enable_grad():
            outputs = predictor(likelihood.problem.sample().given)
            change = (outputs - outputs.detach()).square().mean(len(predictor.batch_shape)) / 2
            gauge = chart.differentiate(change, torch.ones_like(change), True, False)[1]
        own &= chart.active & (gauge.diagonal(dim1=1, dim2=2) > 0)
        factor, failed = torch.linalg.cholesky_ex(restricted(gauge, own))
        half = torch.linalg.solve_triangular(factor, restricted(information, own), upper=False)
        relative = torch.linalg.solve_triangular(factor, half.mT, upper=False).nan_to_num(
            1.0, 1.0, 1.0
        )
        collinear = (
            factor.diagonal(dim1=1, dim2=2).square()
            < 1e-10 * restricted(gauge, own).diagonal(dim1=1, dim2=2)
        ).any(1)
        result |= (torch.linalg.eigvalsh(relative)[:, 0].abs() < 1e-4) & (failed == 0) & ~collinear
    return result


def judge(likelihood: Likelihood, found: Derivatives) -> Verdict:
    chart = likelihood.chart
    information = found.observed if likelihood.smooth else found.outer_product
    interior = _interior(likelihood, information)
    spectrum = values, _, along = _spectrum(likelihood, found.score, information, interior)
    gain = (along.square() / values.abs()).where(values.abs() > _SINGULAR, 0.0)
    firm_gain, slack = (
        gain.where(values.abs() > _WEAK, 0.0).sum(1) / 2,
        max(0.05, 2 * default_tolerance(likelihood.problem)),
    )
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
        "no_maximum": _unbounded(likelihood, information),
    }
    codes, order = torch.zeros_like(least, dtype=torch.long), list(MEANINGS)
    for name, holds in [*conditions.items(), ("not_converged", climbing)]:
        codes.masked_fill_(holds, order.index(name))
    return Verdict(codes, interior)
