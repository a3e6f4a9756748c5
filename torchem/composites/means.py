"""The mean of a transform of a model's values, given those that are observed."""

import math
from collections.abc import Callable, Iterator
from functools import partial, singledispatch
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    IndependentTransform,
    Transform,
)
from torch.utils.checkpoint import checkpoint

from ..data import Rows
from ..families import Categorical, Normal, PointMass, StudentT
from ..families.base import average
from ..families.columnwise import Columnwise
from ..families.elliptical import Elliptical
from ..model import Model
from ..quadrature import log_integral
from ..special import beta_tails
from .alternatives import Alternatives
from .mixture import Mixture
from .product import Product

__all__ = ["Chain", "chain_of", "mean_of", "nonlinear_mean"]

# Transforms to apply in order.
Chain = list[Transform]

# Entries that are integrated at once: of a normal, and where the tails are integrals themselves.
_NORMAL_ENTRIES, _OTHER_ENTRIES = 2048, 64
_LOG_TINY = -720.0
_MOST_COUNTS = 1 << 21
_SOBOL_POINTS, _SOBOL_TOLERANCE = 1 << 15, 2e-3


def chain_of(transform: Transform) -> Iterator[Transform]:
    """Its steps, with each affine one as a plain `AffineTransform`."""
    if isinstance(transform, ComposeTransform):
        yield from (step for part in transform.parts for step in chain_of(part))
    elif isinstance(transform, IndependentTransform):
        yield from chain_of(transform.base_transform)
    elif isinstance(transform, AffineTransform):
        yield AffineTransform(transform.loc, transform.scale)
    elif isinstance(inverse := transform.inv, AffineTransform):
        yield AffineTransform(-inverse.loc / inverse.scale, 1 / inverse.scale)
    else:
        yield transform


class _OnColumns(Transform):
    """A transform of each of `width` columns, for values that hold only some of them."""

    def __init__(self, whole: Transform, columns: list[int], width: int) -> None:
        super().__init__()
        self.whole, self.columns = whole, columns
        self.domain = self.codomain = torch.distributions.constraints.real
        self.sources = [columns.index(j) if j in columns else 0 for j in range(width)]

    def _call(self, x: Tensor) -> Tensor:
        return self.whole(x[..., self.sources])[..., self.columns]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        x = x[..., self.sources]
        return self.whole.log_abs_det_jacobian(x, self.whole(x))[..., self.columns]


def _on_columns(step: Transform, columns: list[int], width: int) -> Transform:
    if not isinstance(step, AffineTransform):
        return step if isinstance(step, ExpTransform) else _OnColumns(step, columns, width)
    loc, scale = (
        value.expand(width)[columns] if isinstance(value, Tensor) else value
        for value in (step.loc, step.scale)
    )
    return AffineTransform(loc, scale)


def _mixes_columns(chain: Chain) -> bool:
    return any(step.domain.event_dim or step.codomain.event_dim for step in chain)


def mean_of(model: Model, chain: Chain, rows: Rows) -> Tensor:
    """E[chain(y) | the row's observed entries], `(*batch, n, D)` or with 1 in place of n.

    It is NaN where no mean exists, and of no meaning at an observed entry.
    """
    if chain and isinstance(chain[-1], AffineTransform):
        return chain[-1](mean_of(model, chain[:-1], rows))
    categories = all(isinstance(family, Categorical) for family in model.families())
    # A category's best guess is its mode, and a point mass has only one value.
    if isinstance(model, PointMass) or not chain or categories:
        shares = rows.weights().expand(*model.batch_shape, -1)
        return ComposeTransform(chain)(model.fill(rows, shares, len(model.batch_shape)))
    return nonlinear_mean(model, chain, rows)


def _not_integrable(model: Model, chain: Chain) -> NotImplementedError:
    return NotImplementedError(
        f"The mean of a {type(model).__name__} under {chain} cannot be integrated. Estimate it "
        "from sample()."
    )


@singledispatch
def nonlinear_mean(model: Model, chain: Chain, rows: Rows) -> Tensor:
    """`mean_of` for a chain whose last step is not affine."""
    raise _not_integrable(model, chain)


@nonlinear_mean.register
def _of_mixture(model: Mixture, chain: Chain, rows: Rows) -> Tensor:
    means = mean_of(model.components, chain, model.below(rows))
    return average(means, model.responsibilities(rows), len(model.batch_shape))


@nonlinear_mean.register
def _of_alternatives(model: Alternatives, chain: Chain, rows: Rows) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*(mean_of(one, chain, rows) for one in model)), -3)


@nonlinear_mean.register
def _of_product(model: Product, chain: Chain, rows: Rows) -> Tensor:
    if _mixes_columns(chain):
        raise _not_integrable(model, chain)
    means = (
        mean_of(part, [_on_columns(t, own, model.n_features) for t in chain], model.view(i, rows))
        for i, (part, own) in enumerate(zip(model.parts, model.columns))
    )
    return model._joined([mean.expand(*model.batch_shape, len(rows), -1) for mean in means])


def _in_chunks(
    function: Callable[..., Tensor], leaf: Model, entries: int, **values: Tensor
) -> Tensor:
    """A function of values `(*batch, n, ...)`, a few rows at a time and with no graph kept."""
    axes = len(leaf.batch_shape) + 1
    shape = torch.broadcast_shapes(
        (*leaf.batch_shape, 1), *(v.shape[:axes] for v in values.values())
    )
    flat = (v.expand(*shape, *v.shape[axes:]).flatten(0, axes - 1) for v in values.values())
    results = [
        checkpoint(function, use_reentrant=False, **dict(zip(values, chunk)))
        for chunk in zip(*(v.split(max(1, entries // leaf.n_features)) for v in flat))
    ]
    return torch.cat(results).unflatten(0, shape)


def _by_parts(
    chain: Chain,
    tails: Callable[[Tensor], tuple[Tensor, Tensor]],
    median: Tensor,
    ends: tuple[Tensor, Tensor],
    scale: Tensor | None = None,
) -> Tensor:
    """E f(Y) = f(m) + ∫ f'(y) P(Y > y) dy above m - ∫ f'(y) P(Y ≤ y) dy below m.

    Both integrands have one sign and are known in logs, so a tail that diverges shows as such.
    """
    f, median = ComposeTransform(chain), median.detach()

    def integrand(side: int, y: Tensor) -> Tensor:
        log_slope, log_tail = f.log_abs_det_jacobian(y, f(y)), tails(y)[side]
        overflowed = ~log_slope.isfinite() & (log_tail < _LOG_TINY)
        return (log_slope + log_tail).masked_fill(overflowed, -torch.inf)

    below, above = (
        log_integral(partial(integrand, side), median, end.detach(), scale).exp()
        for side, end in enumerate(ends)
    )
    # Not every transform knows its sign, but each of torch's takes these two values.
    pair = median.new_tensor([[0.4], [0.6]]).expand(2, median.shape[-1])
    sign = math.prod(step(pair).diff(dim=0).sign() for step in chain)
    return f(median) + sign * (above - below)


@nonlinear_mean.register
def _of_columns(model: Columnwise, chain: Chain, rows: Rows) -> Tensor:
    if model.joint or _mixes_columns(chain):
        raise _not_integrable(model, chain)
    raws = model.raws(rows.given)
    if model.discrete:
        return _in_chunks(partial(_of_counts, model, chain), model, _OTHER_ENTRIES, **raws)

    def of_density(_median: Tensor, **own: Tensor) -> Tensor:
        low, high = (torch.zeros_like(_median) + end for end in model.ends(**own))
        return _by_parts(chain, partial(model.tails, **own), _median, (low, high))

    return _in_chunks(of_density, model, _OTHER_ENTRIES, _median=_median_of(model, raws), **raws)


@torch.no_grad()
def _median_of(family: Columnwise, raws: dict[str, Tensor]) -> Tensor:
    """By bisection over every order of magnitude, of both signs."""
    place = torch.zeros(family.n_features, dtype=torch.float64, device=family.device)
    (low, high), step = (place + end for end in family.ends(**raws)), 700.0
    for _ in range(60):
        median = (place.sign() * (place.abs() - 700).exp()).clamp(low, high)
        lower, upper = family.tails(median, **raws)
        rises = (median == low) | ((upper > lower) & (median < high))
        place, step = place + step * (2 * rises.double() - 1), step / 2
    return median


def _of_counts(family: Columnwise, chain: Chain, /, **raws: Tensor) -> Tensor:
    """A sum over twice as many counts each time, until the later half adds nothing."""
    f, size = ComposeTransform(chain), 64
    while True:
        counts = torch.arange(size, dtype=torch.float64, device=family.device)
        counts = counts[:, None].expand(-1, family.n_features)
        inside = family.supports(counts)
        counts, inside = counts.where(inside, 0.0).unsqueeze(1), inside.unsqueeze(1)
        logs = family.log_pdf(counts, **raws).where(inside, -torch.inf)
        if isinstance(chain[-1], ExpTransform):  # the value may overflow before its term does
            terms = (logs + ComposeTransform(chain[:-1])(counts)).exp()
        else:
            terms = logs.exp() * f(counts).where(logs > _LOG_TINY, 0.0)
        total, later = terms.sum(0), terms[size // 2 :].abs().sum(0)
        covered = logs.logsumexp(0) > -1e-6
        settled = total.isinf() | (covered & ~(later > 1e-13 * total.abs()))
        if settled.all() or 2 * terms.numel() > _MOST_COUNTS * 8 or size >= _MOST_COUNTS:
            return total.where(settled, torch.nan)
        size *= 2


def _covariance(model: Elliptical, raw: Tensor) -> Tensor:
    """`(*batch, n, D, D)`."""
    value = model.structure.constraint.to_value(raw)
    if model.structure.full or model.structure.rank:
        return value
    return (2 * raw).exp().expand(*raw.shape[:-1], model.n_features).diag_embed()


def _conditional(model: Elliptical, rows: Rows) -> dict[str, Tensor]:
    """The `loc`, `log_scale` and any `df` of each column, given the row's observed entries."""
    raws, seen = model.raws(rows.given), ~rows.x.isnan()
    loc, raw = (raws[name] for name in model.names)
    log_scale, df = model.structure.log_marginal_scales(raw), raws.get("df")
    if (model.structure.full or model.structure.rank) and seen.any():
        shares = rows.weights().expand(*model.batch_shape, -1)
        loc = Elliptical.fill(model, rows, shares, len(model.batch_shape))
        by_row = raw.shape[len(model.batch_shape)] > 1
        patterns, which = (seen, ...) if by_row else seen.unique(dim=0, return_inverse=True)
        covariance = _covariance(model, raw)
        cross = covariance * patterns.unsqueeze(-1)
        block = cross * patterns.unsqueeze(-2) + (~patterns).diag_embed()
        explained = torch.linalg.solve_triangular(torch.linalg.cholesky(block), cross, upper=False)
        left = covariance.diagonal(dim1=-2, dim2=-1) - explained.square().sum(-2)
        log_scale = left.masked_fill(patterns, 1.0).clamp_min(1e-300).log() / 2
        log_scale = log_scale if by_row else log_scale[..., which, :]
    if df is None:
        return {"loc": loc, "log_scale": log_scale}
    df = df.exp()
    if seen.any():
        distance, size = model.measure(rows).distance.unsqueeze(-1), seen.sum(-1, keepdim=True)
        log_scale, df = log_scale + ((df + distance) / (df + size)).log() / 2, df + size
    return {"loc": loc, "log_scale": log_scale, "df": df}


def _of_marginals(chain: Chain, loc: Tensor, log_scale: Tensor, df: Any = None) -> Tensor:
    loc, scale = torch.broadcast_tensors(loc, log_scale.exp())

    def tails(y: Tensor) -> tuple[Tensor, Tensor]:
        z = (y - loc) / scale
        if df is None:
            return torch.special.log_ndtr(z), torch.special.log_ndtr(-z)
        return beta_tails(df / 2, df / 2, 2 * (z / df.sqrt()).asinh())

    infinite = torch.full_like(loc, torch.inf)
    return _by_parts(chain, tails, loc, (-infinite, infinite), scale)


def _of_vector(chain: Chain, loc: Tensor, covariance: Tensor) -> Tensor:
    """Quasi-Monte Carlo on antithetic Sobol points; NaN where its two halves disagree."""
    engine = torch.quasirandom.SobolEngine(loc.shape[-1], scramble=True, seed=0)
    points = engine.draw(_SOBOL_POINTS, dtype=torch.float64).to(loc.device) + 2.0**-31
    steps = torch.special.ndtri(points) @ torch.linalg.cholesky(covariance).mT
    values = ComposeTransform(chain)(loc.unsqueeze(-2) + torch.stack([steps, -steps]))
    first, second = values.unflatten(-2, (2, -1)).mean((0, -2)).unbind(-2)
    size = values.abs().mean((0, -2)).amax(-1, keepdim=True)
    return ((first + second) / 2).where((first - second).abs() <= _SOBOL_TOLERANCE * size, math.nan)


@nonlinear_mean.register(Normal)
@nonlinear_mean.register(StudentT)
def _of_elliptical(model: Any, chain: Chain, rows: Rows) -> Tensor:
    is_normal, (*inner, last) = isinstance(model, Normal), cast(Any, chain)
    if _mixes_columns(chain):
        if not is_normal:
            raise _not_integrable(model, chain)
        loc, raw = (model.raws(rows.given)[name] for name in model.names)
        values = {"loc": loc, "covariance": _covariance(model, raw)}
        return _in_chunks(partial(_of_vector, chain), model, _OTHER_ENTRIES, **values)
    values = _conditional(model, rows)
    if isinstance(last, ExpTransform) and all(isinstance(t, AffineTransform) for t in inner):
        scale = math.prod((t.scale for t in inner), start=values["log_scale"].exp())
        mean = (ComposeTransform(inner)(values["loc"]) + scale * scale / 2).exp()
        return mean if is_normal else torch.full_like(mean, torch.inf)
    entries = _NORMAL_ENTRIES if is_normal else _OTHER_ENTRIES
    return _in_chunks(partial(_of_marginals, chain), model, entries, **values)
