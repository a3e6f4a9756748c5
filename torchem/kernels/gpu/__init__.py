"""The Triton backend, for float32 and half-precision rows. It never reads from the device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ...numerics import invert_lower, weighted_total
from ...statistics import Moments, add_up
from ..dispatch import Plan
from ..scorers import Linear, Scorer
from . import passes
from .launch import Packed, launch
from .tiles import EXPANDED

__all__ = ["gradients", "log_sum", "nearest", "posterior", "scores", "statistics"]

# Scores that are stored at a time, where they are stored at all.
_STORED_SCORES = 1 << 25
# Programs that keep a large device busy, and the float64 partial sums that they may write.
_PROGRAMS, _PARTIAL_SUMS = 2048, 1 << 24
_CHOOSE_BLOCK = 1024
# Second moments round up by this, so that rounding never understates a variance.
_ROUND_UP = 1e-6


class _Inferred(NamedTuple):
    """The highest score, the sum of exp(score - peak), and the peak's component: `(M, n)`."""

    peak: Tensor
    mass: Tensor
    label: Tensor
    scores: Tensor

    def log_sum(self) -> Tensor:
        return self.peak + self.mass.log()

    def shares(self, weight: Tensor | float) -> Tensor:
        """The posterior times a weight, in place of the scores."""
        return self.scores.sub_(self.peak[:, None]).exp_().mul_((weight / self.mass)[:, None])


def _rows(x: Tensor) -> tuple[Tensor, int, int, int]:
    x = x.detach() if x.stride(1) == 1 else x.detach().contiguous()
    return x, x.stride(0), *x.shape  # type: ignore[return-value]


def _infer(x: Tensor, packed: Packed, keep_scores: bool) -> _Inferred:
    m, k, n = packed.models, packed.k, len(x)
    peak, mass = x.new_empty(2, m, n, dtype=torch.float32)
    out = _Inferred(
        peak,
        mass,
        peak.new_empty(m, n, dtype=torch.int32),
        peak.new_empty(m, k, n if keep_scores else 1),
    )
    for form in packed.forms:
        programs = m * cdiv(n, packed.tiles["BN"])
        launch(
            passes.infer,
            programs,
            *_rows(x),
            k,
            *form.arguments,
            *out,
            KEEP_SCORES=keep_scores,
            FORM=form.code,
            **packed.tiles,
        )
    return out


def scores(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, Packed(scorer), True).scores.view(*scorer.offset.shape, -1)


def log_sum(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, Packed(scorer), False).log_sum().view(*scorer.offset.shape[:-1], -1)


def posterior(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, Packed(scorer), True).shares(1.0).view(*scorer.offset.shape, -1)


def nearest(x: Tensor, scorer: Scorer) -> tuple[Tensor, Tensor]:
    out, shape = _infer(x, Packed(scorer), False), (*scorer.offset.shape[:-1], -1)
    return out.peak.view(shape), out.label.long().view(shape)


def _span(n: int, programs_per_span: int, sums_per_span: int, step: int) -> int:
    """The rows that one program adds, as a multiple of `step`."""
    spans = max(1, min(cdiv(_PROGRAMS, programs_per_span), _PARTIAL_SUMS // sums_per_span))
    return cdiv(n, spans * step) * step


def _add_diagonal(
    x: Tensor, packed: Packed, weight: Tensor, shares: Tensor | None
) -> tuple[Tensor, Moments]:
    m, k, d, n, tiles = packed.models, packed.k, packed.d, len(x), packed.tiles
    one_pass = k <= tiles["BK"]
    if shares is None and not one_pass:
        peak, mass = _infer(x, packed, False)[:2]
    else:
        peak, mass = weight.new_ones(2, m, n)
    per_span = m * cdiv(k, tiles["BK"]) * cdiv(d, tiles["BD"])
    span = _span(n, per_span, m * k * (1 + 2 * d), 4 * tiles["BN"])
    sums = x.new_empty(m, cdiv(n, span), k, 1 + 2 * d, dtype=torch.float64)
    for form in packed.forms:
        launch(
            passes.add_diagonal, per_span * cdiv(n, span), *_rows(x), k, *form.arguments,
            peak, mass, weight, weight if shares is None else shares, span, sums,
            GIVEN=shares is not None, ONE_PASS=one_pass, FORM=form.code, **tiles,
        )  # fmt: skip
    count, first, second = sums.sum(1).split([1, d, d], -1)
    expanded = packed.form == EXPANDED.value
    origin = packed.centre[:, None].where(expanded, packed.mean).double()
    scale = packed.scale[:, None].where(expanded, packed.whitener).double()
    return peak + mass.log(), Moments(origin, count[..., 0], first / scale, second / scale / scale)


def _add_full(x: Tensor, packed: Packed, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Counts, and whitened sums `(M, K, D + 1, D)`, over the rows whose share is not negligible."""
    components, d, n = packed.models * packed.k, packed.d, len(x)
    tiles = packed.row_tiles
    per_span = components * cdiv(d, tiles["BD"]) ** 2
    span = _span(n, per_span, components * (d + 1) * d, _CHOOSE_BLOCK)
    spans = cdiv(n, span)
    threshold = torch.linalg.vector_norm(shares, 1, -1) * (2.0**-25 / n)
    chosen, counts = (
        torch.empty_like(shares, dtype=torch.int32),
        x.new_empty(components * spans, dtype=torch.int32),
    )
    launch(
        passes.choose,
        components * spans,
        shares,
        threshold,
        n,
        span,
        chosen,
        counts,
        BLOCK=_CHOOSE_BLOCK,
    )
    sums = x.new_zeros(packed.models, packed.k, spans, d + 1, d, dtype=torch.float64)
    launch(
        passes.add_full,
        per_span * spans,
        *_rows(x),
        packed.mean,
        packed.whitener,
        packed.shared,
        shares,
        span,
        chosen,
        counts,
        sums,
        **tiles,
    )
    return shares.sum(-1).double(), sums.sum(2)


def _stored_shares(
    x: Tensor, packed: Packed, weight: Tensor, shares: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Chunks of rows, with their log-sums and weighted posteriors, unless `shares` are given."""
    if shares is not None:
        yield slice(None), weight, shares
        return
    size = max(_CHOOSE_BLOCK, _STORED_SCORES // (packed.models * packed.k))
    for start in range(0, len(x), size):
        part = slice(start, start + size)
        out = _infer(x[part], packed, True)
        yield part, out.log_sum(), out.shares(weight[:, part])


def _unwhiten(count: Tensor, sums: Tensor, packed: Packed, round_up: float) -> Moments:
    d = packed.d
    second = sums[..., :d, :].tril() + sums[..., :d, :].tril(-1).mT
    second.diagonal(dim1=-2, dim2=-1).mul_(1 + round_up)
    factor = invert_lower(packed.whitener.double())
    first = (factor @ sums[..., d, :, None])[..., 0]
    return Moments(packed.mean.double(), count, first, factor @ second @ factor.mT)


def _per_model(weight: Tensor | None, x: Tensor, packed: Packed) -> Tensor:
    weight = x.new_ones(len(x), dtype=torch.float32) if weight is None else weight.float()
    return weight.expand(*packed.shape[:-1], len(x)).reshape(packed.models, -1).contiguous()


def _per_component(shares: Tensor | None, packed: Packed) -> Tensor | None:
    if shares is None:
        return None
    return shares.float().reshape(packed.models, packed.k, -1).contiguous()


def _accumulate(
    x: Tensor, packed: Packed, weight: Tensor, shares: Tensor | None, round_up: float
) -> tuple[Tensor, Moments]:
    if not packed.full:
        log_sums, moments = _add_diagonal(x, packed, weight, shares)
        moments.second *= 1 + round_up
        total, moments = weighted_total(log_sums, weight), moments.about(packed.mean.double())
    else:
        total, count, sums = add_up(
            (weighted_total(log_sums, weight[:, part]), *_add_full(x[part], packed, stored))
            for part, log_sums, stored in _stored_shares(x, packed, weight, shares)
        )
        moments = _unwhiten(count, sums, packed, round_up)
    unflattened = moments.map(lambda part: part.reshape(*packed.shape, *part.shape[2:]))
    return total.view(packed.shape[:-1]), unflattened


def gradients(
    x: Tensor,
    scorer: Scorer,
    by_x: bool,
    *,
    weight: Tensor | None = None,
    shares: Tensor | None = None,
) -> tuple[Moments, Tensor | None]:
    packed = Packed(scorer)
    weight, shares = _per_model(weight, x, packed), _per_component(shares, packed)
    moments = _accumulate(x, packed, weight, shares, 0.0)[1]
    if not by_x:
        return moments, None
    gradient = x.new_empty(x.shape, dtype=torch.float32)
    tiles = packed.row_tiles
    for part, _, stored in _stored_shares(x, packed, weight, shares):
        if isinstance(scorer, Linear):  # in float64, which TF32 does not reach
            gradient[part] = stored.flatten(0, 1).T.double() @ scorer.coefficients.flatten(0, -2)
            continue
        programs = cdiv(stored.shape[-1], tiles["BN"]) * cdiv(packed.d, tiles["BD"])
        launch(
            passes.pull, programs, *_rows(x[part]), packed.models * packed.k, packed.mean,
            packed.whitener, packed.shared, stored, gradient[part], IS_FULL=packed.full, **tiles,
        )  # fmt: skip
    return moments, gradient


def statistics(
    x: Tensor,
    scorer: Scorer,
    plan: Plan,
    *,
    weight: Tensor | None = None,
    shares: Tensor | None = None,
) -> tuple[Tensor, Moments]:
    # Given shares come with parameters that say nothing yet of how far apart the clusters lie.
    packed = Packed(scorer, may_expand=shares is None)
    shares = _per_component(shares, packed)
    return _accumulate(x, packed, _per_model(weight, x, packed), shares, _ROUND_UP)
