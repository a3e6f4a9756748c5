"""Exponential families, whose scores are one matrix product with terms of the data."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..data import Rows
from ..derived import derived
from ..hooks import Request
from ..kernels import KERNEL_CHUNKS, Fused, FusedLinear, Linear, row_sums, select
from ..numerics import (
    all_hold,
    finite,
    is_traced,
    log_product,
    masked_product,
)
from ..priors import Anchor, Conjugate, Prior
from ..statistics import Moments
from .columnwise import Columnwise

__all__ = ["LARGEST_CONCENTRATION", "ExponentialFamily", "units"]

# The counterpart of a normal's variance floor.
LARGEST_CONCENTRATION = 1e8
# float32 serves while the products in a typical score add up to less than this for each column.
_NARROW_MAGNITUDE = 32


def units(spread: Tensor) -> Tensor:
    """The log of each column's spread, or 0 for a constant one."""
    return spread.where(spread > 0, 1.0).log()


class ExponentialFamily(Columnwise):
    """log p(x) = Σₜ natural[t] terms[t](x) - partition + base(x), for each column.

    The statistics are each column's count and the totals of the terms, `(*batch, T, D)`.
    """

    # The slot whose Dirichlet, Beta or Gamma prior `pseudo_statistics` serves.
    conjugate: str | None = None
    n_terms = 1
    scorer: ClassVar[Any] = Linear

    def terms(self, x: Tensor) -> list[Tensor]:
        return self.scorer.terms(x)

    def log_base(self, x: Tensor) -> Tensor:
        """Of each count. It must be 0 for the `safe` one."""
        return x.new_zeros(())

    def row_base(self, x: Tensor) -> Tensor | None:
        has_base = type(self).log_base is not ExponentialFamily.log_base
        return row_sums(self.log_base, x) if has_base else None

    def natural(self, **raws: Tensor) -> tuple[list[Tensor], Tensor]:
        """The terms' coefficients, and the log-partition."""
        raise NotImplementedError

    def expected_terms(self, **raws: Tensor) -> list[Tensor]:
        return [self.expected(**raws)]

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        """The raw values that maximise the likelihood of the terms' means, with some `held`."""
        raise NotImplementedError

    def pseudo_statistics(self, counts: Tensor, rate: Any) -> tuple[Tensor, list[Tensor]]:
        """The count and totals that the conjugate prior is worth."""
        raise NotImplementedError

    def compact(self, coefficients: list[Tensor], partition: Tensor) -> tuple[list[Tensor], Tensor]:
        """The same scores from fewer of the first terms, if a kernel can then save work."""
        return coefficients, partition

    def complete(self, count: Tensor, totals: Tensor, eps: float) -> Tensor:
        """All the totals from those of `compact`'s terms, which are good to `eps`."""
        return totals

    # Scores and sums.

    def log_pdf(self, x: Tensor, **raws: Tensor) -> Tensor:
        coefficients, partition = self.natural(**raws)
        return sum(map(masked_product, coefficients, self.terms(x)), self.log_base(x) - partition)

    def _table(self, rows: Rows, n_terms: int, dtype: torch.dtype) -> tuple[Tensor, Any]:
        """The terms side by side, then if NaN is integrated what was observed; and any base."""
        integrates = self.integrates(rows)

        def of_chunk(chunk: Tensor) -> tuple[list[Tensor], Any]:
            x, inside, base = self.screen(
                chunk.type(torch.promote_types(chunk.dtype, dtype)), integrates
            )
            parts = self.terms(x)[:n_terms]
            if (own := self.row_base(x)) is not None:
                base = own if base is None else base + own
            if inside is not None:
                parts = [part.where(inside, 0.0) for part in parts]
            if integrates:
                parts.append(
                    torch.ones_like(x[:, : 1 if self.joint else None])
                    if inside is None
                    else inside.to(x.dtype)
                )
            return parts, base

        def compute() -> tuple[Tensor, Any]:
            chunks = [piece.x for piece in rows.but().chunks(self.n_features / 4)]
            if len(chunks) == 1 or rows.x.requires_grad or is_traced():
                parts, base = of_chunk(rows.x)
                return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).type(dtype), base
            table, bases, start = rows.x, None, 0  # the rows serve until a chunk's terms differ
            for chunk in chunks:
                (parts, base), place = of_chunk(chunk), slice(start, start + len(chunk))
                if table is rows.x and (len(parts) > 1 or parts[0] is not chunk):
                    table = chunk.new_empty(len(rows), sum(p.shape[1] for p in parts), dtype=dtype)
                    table[:start, : self.n_features] = rows.x[:start]
                if table is not rows.x:
                    torch.cat(parts, 1, out=table[place])
                if base is not None:
                    if bases is None:
                        bases = chunk.new_zeros(len(rows), dtype=torch.float64)
                    bases[place] = base
                start = place.stop
            return table, bases

        return rows.remember((self.token, n_terms, dtype), compute)

    def _linear(self, integrates: bool, coefficients: list[Tensor], partition: Tensor) -> Linear:
        if integrates:
            return Linear(
                torch.cat([*coefficients, -partition], -1), partition.new_zeros(self.batch_shape)
            )
        return Linear(torch.cat(coefficients, -1), -partition.sum(-1))

    def _unpack(self, rows: Rows, count: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        groups = 1 if self.joint else self.n_features
        if self.integrates(rows):
            count, sums = sums[..., -groups:], sums[..., :-groups]
        else:
            count = count.unsqueeze(-1).expand(*count.shape, groups)
        return count, sums.unflatten(-1, (-1, self.n_features))

    def backend(self, rows: Rows) -> Any:
        # One model's sums are a plain product in float64, which makes its estimate exact at once.
        lone = not self.batch_shape and rows.plan.backend == "auto" and not rows.plan.scoring
        if self.conditional or lone:
            return None
        return select(rows.x, self.batch_shape.numel(), rows.plan)

    @torch.no_grad()
    def _rounding(self, coefficients: list[Tensor], raws: dict[str, Tensor]) -> Tensor | None:
        """What float32 coefficients take from a typical score, which would blur a fit's gains.

        None if float32 would lose the differences between scores. This reads the device.
        """
        each = finite(torch.cat(coefficients, -1))
        typical = finite(torch.cat(self.expected_terms(**raws)[: len(coefficients)], -1))
        large = (each * typical).abs_().sum(-1).max() > _NARROW_MAGNITUDE * (self.n_features + 8)
        return (
            None if large | (each.abs().max() > 1e12) else ((each - each.float()) * typical).sum(-1)
        )

    @derived
    def _kernel_linear(
        self, log_weights: Tensor, integrates: bool, wide: bool, in_tiles: bool
    ) -> tuple[Linear, int, torch.dtype]:
        """With the number of terms that it reads, and their dtype. `wide` rows are float64."""
        raws = self.constants()
        coefficients, partition = self.compact(*self.natural(**raws))
        lost = None if wide else self._rounding(coefficients, raws)
        weights, offset = self._linear(integrates, coefficients, partition)
        offset = offset + (log_weights if lost is None else log_weights + lost)
        linear = (self.scorer if in_tiles else Linear)(weights, offset)
        return linear, len(coefficients), torch.float64 if lost is None else torch.float32

    def _has_terms_in_tiles(self, rows: Rows) -> bool:
        """Whether the kernel works the terms out itself, which is faster than a table used once."""
        if self.scorer is Linear or self.integrates(rows) or not self._host_backend(rows):
            return False
        x = rows.x.detach()

        def suits() -> bool:
            if rows.memo is not None and rows.plan.room >= self.n_terms * x.nbytes:
                return False
            return self.scorer.covers(x) and (not self.joint or all_hold(self.supports(x)))

        return rows.remember((self.token, "in tiles"), suits)

    def bind(self, backend: Any, rows: Rows, log_weights: Tensor) -> Fused | None:
        wide, in_tiles = rows.x.dtype == torch.float64, self._has_terms_in_tiles(rows)
        if not in_tiles and self.needs_limits(rows):
            return None
        linear, n_terms, dtype = self._kernel_linear(
            log_weights, self.integrates(rows), wide, in_tiles
        )
        if in_tiles:
            terms, base = rows.remember(dtype, lambda: rows.x.type(dtype)), None
        else:
            terms, base = self._table(rows, n_terms, dtype)
        # A backend may have no kernel for the terms' dtype.
        if select(terms[:, : self.n_features], self.batch_shape.numel(), rows.plan) is None:
            return None

        def unpack(moments: Moments) -> tuple[Tensor, Tensor]:
            count, totals = self._unpack(rows, moments.count, moments.first)
            return count, self.complete(count, totals, torch.finfo(terms.dtype).eps)

        return FusedLinear(backend, terms, linear, base, unpack)

    def fused_width(self, rows: Rows) -> float:
        return (self.n_terms + self.integrates(rows)) * self.n_features / KERNEL_CHUNKS

    def plain_width(self, rows: Rows) -> float:
        k = self.batch_shape.numel()
        return k * self.n_features if self.conditional else k + self.n_terms * self.n_features

    @derived
    def _plain_linear(self, integrates: bool) -> tuple[Tensor, Tensor]:
        weights, offset = self._linear(integrates, *self.natural(**self.constants()))
        return weights, offset.unsqueeze(-1)

    def plain_density(self, rows: Rows) -> Tensor:
        table, base = self._table(rows, self.n_terms, torch.float64)
        if not self.conditional:
            weights, offset = self._plain_linear(self.integrates(rows))
            scores = log_product(weights, table.T) + offset
            return scores if base is None else scores + base
        coefficients, partition = self.natural(**self.raws(rows.given))
        terms = table.split(self.n_features, 1)
        if self.integrates(rows):
            partition = masked_product(-partition, terms[-1]).neg()
        products = (masked_product(c, term).sum(-1) for c, term in zip(coefficients, terms))
        return sum(products, -partition.sum(-1) if base is None else base - partition.sum(-1))

    def plain_statistics(self, rows: Rows, shares: Tensor) -> Any:
        table = self._table(rows, self.n_terms, torch.float64)[0]
        return self._unpack(rows, shares.sum(-1), shares @ table)

    def expected_statistics(self, count: Tensor) -> Any:
        if self.has_modules:
            return ()
        count = count.unsqueeze(-1).expand(*count.shape, 1 if self.joint else self.n_features)
        return count, count.unsqueeze(-2) * torch.stack(self.expected_terms(**self.constants()), -2)

    # The M-step.

    def absorbs_prior(self, name: str) -> bool:
        prior = self.priors.get(name)
        return (
            prior is None
            or isinstance(prior, Anchor)
            or (isinstance(prior, Conjugate) and name == self.conjugate)
        )

    def anchors(self, count: float) -> dict[str, Prior]:
        if self.has_modules:
            return super().anchors(count)
        rows = torch.full(self.batch_shape, count, dtype=torch.float64, device=self.device)
        return {self.closed_form[0]: Anchor(*self.expected_statistics(rows))}

    def log_kernel(self, count: Tensor, totals: Tensor) -> Tensor:
        """The log-likelihood of rows with these statistics, without the base."""
        coefficients, partition = self.natural(**self.constants())
        return masked_product(torch.stack(coefficients, -2), totals).sum((-2, -1)) - (
            count * partition
        ).sum(-1)

    def maximize(self, sums: Any, request: Request) -> None:
        held = {name: slot for name, slot in self.slots.items() if slot not in request.slots}
        if len(held) == len(self.slots):
            return
        count, totals = sums[0], list(sums[1].unbind(-2))
        for name, prior in self.priors.items():
            if isinstance(prior, Anchor):
                more, added = prior.on(count.device).count, list(prior.totals.unbind(-2))
            elif isinstance(prior, Conjugate) and name == self.conjugate:
                counts = prior.pseudo_counts(self.slots[name])
                more, added = self.pseudo_statistics(counts, prior.rate)
            else:
                continue
            count, totals = count + more, [a + b for a, b in zip(totals, added)]
        means = [total / count for total in totals]
        raws = self.solve(means, {name: slot.read() for name, slot in held.items()}, request.spread)
        self.update(request, count, **raws)
