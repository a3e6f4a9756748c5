"""The Fisher information of a raw parameter, as the two linear maps that fits need.

It makes extrapolation and gradient steps independent of the data's units.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ..numerics import finite
from .constraints import LONGEST_LOG_STEP

__all__ = [
    "Diagonal",
    "Factored",
    "Information",
    "Joint",
    "OfDirichlet",
    "OfFactors",
    "OfLogits",
    "OfMean",
    "OfWhitener",
    "natural_steps",
    "plain_gradients",
    "probe",
    "with_diagonal",
]

_PROBES = 6
# Numbers in the roots of a block whose units each get their own.
_MOST_ROOTS = 1 << 20


class Information(Protocol):
    def times(self, step: Tensor) -> Tensor:
        """The gradient whose natural gradient is this step."""

    def step(self, gradient: Tensor) -> Tensor:
        """The natural gradient, shortened where it would outrun the linear approximation."""


@dataclass(slots=True)
class Diagonal:
    """Information that broadcasts against the raw values, and the longest step of each."""

    information: Tensor
    longest: float = torch.inf

    def times(self, step: Tensor) -> Tensor:
        return step * self.information

    def step(self, gradient: Tensor) -> Tensor:
        return (gradient / self.information.clamp_min(1e-300)).clamp(-self.longest, self.longest)


@dataclass(slots=True)
class OfLogits(Diagonal):
    """For a softmax, given the expected counts. A shift of all its logits has no gradient."""

    def times(self, step: Tensor) -> Tensor:
        counts = self.information
        shift = (step * counts).sum(-1, keepdim=True) / counts.sum(-1, keepdim=True)
        return (step - shift) * counts


@dataclass(slots=True)
class OfMean:
    """count Wᵀ W, for the mean of a normal with whitener W. `count` is `(*batch, 1)`."""

    whitener: Tensor
    count: Tensor

    def times(self, step: Tensor) -> Tensor:
        return (self.whitener.mT @ (self.whitener @ step.unsqueeze(-1))).squeeze(-1) * self.count

    def step(self, gradient: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.whitener.mT, gradient[..., None], upper=True)
        return torch.linalg.solve_triangular(self.whitener, half, upper=False)[..., 0] / self.count


@dataclass(slots=True)
class OfWhitener:
    """For `PositiveDefinite`'s raw values. `count` is `(*batch, 1, 1)`.

    Row j of A is a regression, whose information is the covariance of the columns before j over
    the residual variance. Each log scale has 2 a row, and is independent of A.
    """

    whitener: Tensor
    count: Tensor

    def _precisions(self) -> Tensor:
        return self.whitener.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)

    def times(self, step: Tensor) -> Tensor:
        whitener, by_scale = self.whitener, step.diagonal(dim1=-2, dim2=-1)
        half = torch.linalg.solve_triangular(whitener, step.tril(-1), upper=False, left=False)
        whole = torch.linalg.solve_triangular(whitener.mT, half, upper=True, left=False)
        gradient = whole.mul_(self._precisions().square()).tril_(-1)
        gradient.diagonal(dim1=-2, dim2=-1).add_(by_scale, alpha=2)
        return gradient.mul_(self.count)

    def step(self, gradient: Tensor) -> Tensor:
        unitless = (gradient.tril(-1) @ self.whitener.mT).tril(-1) / self._precisions()
        longest = unitless.abs().amax(-1, keepdim=True) / LONGEST_LOG_STEP
        step = (unitless / torch.maximum(self.count, longest)) @ self.whitener / self._precisions()
        of_scales = Diagonal(2 * self.count[..., 0], LONGEST_LOG_STEP)
        return step + of_scales.step(gradient.diagonal(dim1=-2, dim2=-1)).diag_embed()


@dataclass(slots=True)
class OfFactors:
    """count Σ⁻¹, for a mean and for `Factors`' loadings, with 2 a row for its log scales.

    `raw` is the covariance's, and `count` is `(*batch, 1, 1)`.
    """

    raw: Tensor
    count: Tensor

    def _apply(self, vector: Tensor, inverse: bool) -> Tensor:
        scales = self.raw[..., :1].exp()
        loadings, of_mean = self.raw[..., 1:] / scales, vector.ndim < self.raw.ndim
        columns = vector.unsqueeze(-1) if of_mean else vector[..., 1:]
        if inverse:
            columns = columns * scales
            result = (columns + loadings @ (loadings.mT @ columns)) * scales / self.count
        else:
            columns, inner = columns / scales, loadings.mT @ loadings
            inner.diagonal(dim1=-2, dim2=-1).add_(1)
            explained = loadings @ torch.linalg.solve_ex(inner, loadings.mT @ columns)[0]
            result = (columns - explained) / scales * self.count
        if of_mean:
            return result[..., 0]
        own = Diagonal(2 * self.count, LONGEST_LOG_STEP)
        return torch.cat([(own.step if inverse else own.times)(vector[..., :1]), result], -1)

    def times(self, step: Tensor) -> Tensor:
        return self._apply(step, False)

    def step(self, gradient: Tensor) -> Tensor:
        return self._apply(gradient, True)


def _shortened(step: Tensor, length: Tensor, longest: float) -> Tensor:
    return step / (length / longest).clamp_min(1.0)


@dataclass(slots=True)
class OfDirichlet:
    """For the logs of concentrations on the last axis. `count` broadcasts against them."""

    concentration: Tensor
    count: Tensor

    def _parts(self) -> tuple[Tensor, Tensor]:
        return self.concentration.polygamma(1), self.concentration.sum(-1, True).polygamma(1)

    def times(self, step: Tensor) -> Tensor:
        (own, shared), change = self._parts(), step * self.concentration
        return (own * change - shared * change.sum(-1, True)) * self.concentration * self.count

    def step(self, gradient: Tensor) -> Tensor:
        own, shared = self._parts()
        scaled = gradient / (self.count * self.concentration * own)
        slack = (1 / shared - (1 / own).sum(-1, True)).clamp_min(1e-300)
        step = (scaled + scaled.sum(-1, True) / slack / own) / self.concentration
        return _shortened(step, step.abs().amax(-1, True), LONGEST_LOG_STEP)


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    if matrix.ndim > 2 and matrix.shape[:-2] != vector.shape[:-1]:  # it is shared
        return torch.einsum("...pq,...q->...p", matrix, vector)
    return (vector.unsqueeze(-2) @ matrix.mT).squeeze(-2)


@dataclass(slots=True, eq=False)
class Joint:
    """Information between several slots: `scale` times `matrix`, `(*units, P, P)`.

    Each slot's raw values, reshaped to `(*units, width)`, are its part of the P. A unit's step
    is shortened to `longest` in its largest entry.
    """

    widths: dict[Any, int]
    units: torch.Size
    matrix: Tensor
    scale: Tensor
    longest: float

    def apply(self, parts: dict[Any, Tensor], inverse: bool) -> dict[Any, Tensor]:
        """`step` if `inverse`, else `times`, with the slots that are not in `parts` held."""
        slots = [slot for slot in self.widths if slot in parts]
        vector = torch.cat([parts[slot].reshape(*self.units, -1) for slot in slots], -1)
        own = self if len(slots) == len(self.widths) else self.restricted(slots)
        result = own.step(vector) if inverse else own.times(vector)
        pieces = result.split([self.widths[slot] for slot in slots], -1)
        return {slot: piece.reshape(parts[slot].shape) for slot, piece in zip(slots, pieces)}

    def _select(self, matrix: Tensor, slots: list[Any], axis: int) -> Tensor:
        pieces = zip(self.widths, matrix.split(list(self.widths.values()), axis))
        return torch.cat([piece for slot, piece in pieces if slot in slots], axis)

    def restricted(self, slots: list[Any]) -> "Joint":
        return replace(self, matrix=self._select(self._select(self.matrix, slots, -1), slots, -2))

    def times(self, step: Tensor) -> Tensor:
        return _times(self.matrix, step) * self.scale

    def step(self, gradient: Tensor) -> Tensor:
        units = finite(self.matrix.diagonal(dim1=-2, dim2=-1).rsqrt())
        unitless = self.matrix * units[..., None] * units[..., None, :]
        unitless.diagonal(dim1=-2, dim2=-1).fill_(1 + 1e-12)
        step = _times(torch.linalg.inv_ex(unitless)[0], gradient * units) * units / self.scale
        return _shortened(step, step.abs().amax(-1, True), self.longest)


@dataclass(slots=True, eq=False)
class Factored(Joint):
    """`scale` times Rᵀ R, where `matrix` is the upper triangular R.

    A unit's step is shortened until its product with `gauge` has the length `longest`.
    """

    gauge: Tensor

    def restricted(self, slots: list[Any]) -> Joint:
        root = torch.linalg.qr(self._select(self.matrix, slots, -1), "r").R
        return replace(self, matrix=root, gauge=self._select(self.gauge, slots, -1))

    def times(self, step: Tensor) -> Tensor:
        return _times(self.matrix.mT, _times(self.matrix, step)) * self.scale

    def step(self, gradient: Tensor) -> Tensor:
        # Units that share one root are the columns of one solve.
        shared = self.matrix.ndim > 2 and self.matrix.shape[-3] < gradient.shape[-2]
        root = self.matrix.squeeze(-3) if shared else self.matrix
        columns = gradient.mT if shared else gradient.unsqueeze(-1)
        half = torch.linalg.solve_triangular(root.mT, columns, upper=False)
        step = torch.linalg.solve_triangular(root, half, upper=True)
        step = (step.mT if shared else step.squeeze(-1)) / self.scale
        if self.longest == torch.inf:
            return step
        return _shortened(step, _times(self.gauge, step).norm(dim=-1, keepdim=True), self.longest)


def with_diagonal(information: dict[Any, Any], added: dict[Any, Tensor]) -> dict[Any, Any]:
    """The information in modules' weights, plus a diagonal for some of them."""
    result = dict(information)
    for slot, diagonal in added.items():
        if isinstance(own := information[slot], Diagonal):
            result[slot] = replace(own, information=own.information + diagonal)
        elif result[slot] is own and own.units.numel() * own.matrix.shape[-1] ** 2 <= _MOST_ROOTS:
            parts = (added.get(one, torch.zeros_like(one.raw)) for one in own.widths)
            rows = torch.cat([part.reshape(*own.units, -1) for part in parts], -1)
            rows = (rows / own.scale).sqrt().diag_embed()
            root = torch.linalg.qr(torch.cat([own.matrix.expand_as(rows), rows], -2), "r").R
            result |= dict.fromkeys(own.widths, replace(own, matrix=root))
    return result


def _mapped(inverse: bool) -> Callable[[dict[Any, Any], dict[Any, Tensor]], list[Tensor]]:
    def apply(information: dict[Any, Any], parts: dict[Any, Tensor]) -> list[Tensor]:
        results: dict[Any, Tensor] = {}
        for slot, part in parts.items():
            own = information[slot]
            if not isinstance(own, Joint):
                results[slot] = own.step(part) if inverse else own.times(part)
            elif slot not in results:
                results |= own.apply(parts, inverse)
        return [results[slot] for slot in parts]

    return apply


# Both take the information and one tensor for each of some slots.
natural_steps, plain_gradients = _mapped(True), _mapped(False)


def probe(outputs: Tensor, weights: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """Σ weights (∂ outputs / ∂ parameter)², estimated by a few random sums.

    `outputs` is `(*batch, n, width)`. The signs are fixed, and the same for each model.
    """
    generator = torch.Generator().manual_seed(0)
    totals = [torch.zeros_like(parameter, dtype=torch.float64) for parameter in parameters]
    for _ in range(_PROBES):
        signs = torch.randint(2, outputs.shape[-2:], generator=generator, device="cpu") * 2 - 1
        upstream = (signs.to(outputs.device) * weights.sqrt()).expand_as(outputs)
        gradients = torch.autograd.grad(
            outputs, parameters, upstream, retain_graph=True, materialize_grads=True
        )
        for total, gradient in zip(totals, gradients):
            total += gradient.to_dense().double() ** 2 / _PROBES
    return totals
