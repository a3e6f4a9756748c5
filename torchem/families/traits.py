"""What the arguments of an unknown density mean, found by trying it at a few points."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from ..numerics import finite
from .torch_classes import ends_of, method_of

__all__ = ["Traits", "find_traits"]

Values = dict[str, Tensor]

_POINTS, _STEP = 12, 1e-5


@dataclass
class Traits:
    """An argument that no dictionary names is a shape, which has no units.

    Attributes:
        inside: one event in the support of the first trial values.
        moving: whether the support may depend on the arguments.
        shifts: what each argument gains when 1 is added to the data.
        powers: the power of the data's units in each.
        log_powers: the same, for the real arguments that are logarithms.
        jumps: the ends, 0 for the lower, that move and at which the density jumps to zero.
        edges: the arguments that move those ends.
    """

    inside: Tensor
    moving: bool
    shifts: dict[str, float] = field(default_factory=dict)
    powers: dict[str, float] = field(default_factory=dict)
    log_powers: dict[str, float] = field(default_factory=dict)
    jumps: tuple[int, ...] = ()
    edges: tuple[str, ...] = ()


def _ends(distribution: Any) -> Tensor:
    """`(2, *batch)`; infinite for vectors."""
    zeros = torch.zeros(distribution.batch_shape, dtype=torch.float64, device="cpu")
    if distribution.event_shape:
        return torch.stack([zeros - torch.inf, zeros + torch.inf])
    return torch.stack([zeros + end for end in ends_of(distribution, zeros)])


def _points(distribution: Any) -> Tensor:
    """A few events well inside the support. A class need not have a sampler."""
    shape, support = distribution.batch_shape + distribution.event_shape, distribution.support
    low, high = _ends(distribution)
    if support.is_discrete:
        if distribution.event_shape:  # one count, in the first place
            return (torch.arange(shape[-1], device="cpu") == 0).double().expand(1, *shape)
        return finite(low)[None]
    generator = torch.Generator().manual_seed(0)
    if distribution.event_shape:
        transform = transform_to(support)
        shape = transform.inverse_shape(shape)
    z = torch.randn(_POINTS, *shape, generator=generator, dtype=torch.float64, device="cpu") / 2
    if distribution.event_shape:
        return transform(z)
    one_sided = (low + z.exp()).where(low.isfinite(), (high - z.exp()).where(high.isfinite(), z))
    between = low.lerp(high, z.sigmoid())
    return between.where(high - low < 100, one_sided.where(~((low < -20) & (high > 20)), z))


def _invariance(
    build: Callable[[Values], Any], trials: list[Values], real: list[str], scales: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """How fast to multiply each argument, and to add to each, as the data is scaled or shifted.

    The density and the support must follow the data, which is a linear equation in those rates.
    """
    moves = [(name, True) for name in trials[0] if scales] + [(name, False) for name in real]
    if not moves:
        return {}, {}
    equations = []
    for values in trials:
        example = build(values)
        x, entries = _points(example), example.event_shape.numel()
        if example.support is constraints.positive_definite:
            entries = (entries + example.event_shape[0]) // 2

        def changed(values: Values, step: float, x: Tensor = x, entries: int = entries) -> Tensor:
            one = build(values)
            scores = method_of(one, "log_prob", x * (1 + step) if scales else x + step)
            ends = _ends(one) / (1 + step) if scales else _ends(one) - step
            return torch.cat([scores.flatten() + scales * entries * step, ends.flatten()])

        columns = [changed(values, _STEP) - changed(values, -_STEP)]
        for name, multiplies in moves:
            steps = _STEP * (values[name] if multiplies else 1)
            up, down = (changed(values | {name: values[name] + s}, 0.0) for s in (steps, -steps))
            columns.append(up - down)
        equations.append(torch.stack(columns, 1) / (2 * _STEP))
    table = torch.cat(equations)
    of_data, of_moves = table[table.isfinite().all(1)].split([1, len(moves)], 1)
    rates = (2 * torch.linalg.pinv(of_moves, atol=1e-6) @ -of_data).round() / 2
    if not torch.allclose(of_moves @ rates, -of_data, 1e-4, 1e-4):
        return {}, {}
    found = [(*move, rate) for move, rate in zip(moves, rates.flatten().tolist()) if rate]
    multiplied = {name: rate for name, multiplies, rate in found if multiplies}
    return multiplied, {name: rate for name, multiplies, rate in found if not multiplies}


def _jumps(distribution: Any, side: int) -> bool:
    """Whether the density levels off towards an end, at a height that matters."""
    end, x = _ends(distribution)[side], _points(distribution)
    near, nearer = method_of(
        distribution, "log_prob", torch.stack([end.lerp(x[0], 1e-6), end.lerp(x[0], 1e-9)])
    )
    typical = method_of(distribution, "log_prob", x).mean(0)
    return bool((((near - nearer).abs() < 1e-3) & (nearer > typical - 12)).all())


@torch.no_grad()
def find_traits(build: Callable[[Values], Any], trials: list[Values], real: list[str]) -> Traits:
    """`trials` are two sets of ordinary values on the host, and `real` names the unconstrained."""
    first = trials[0]
    example = build(first)
    ends = _ends(example)
    moves = {name: _ends(build(first | {name: first[name] * 1.01})) != ends for name in first}
    # An end may exist only for other values, and a vector's support shows none.
    computed = isinstance(type(example).support, property) and not example.support.is_discrete
    moving = computed or any(moved.any() for moved in moves.values())
    traits = Traits(_points(example)[0], moving)
    if example.support.is_discrete:
        return traits
    traits.shifts = _invariance(build, trials, real, False)[1]
    traits.powers, traits.log_powers = _invariance(build, trials, real, True)
    traits.jumps = tuple(
        side
        for side in (0, 1)
        if any(moved[side].any() for moved in moves.values()) and _jumps(example, side)
    )
    traits.edges = tuple(name for name in first if moves[name][list(traits.jumps)].any())
    return traits
