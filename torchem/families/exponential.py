"""Exponential families, whose scores are one matrix product with terms of the data."""

from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..derived import derived
from ..hooks import Request
from ..kernels import KERNEL_CHUNKS, Fused, FusedLinear, Linear, select
from ..numerics import all_finite, finite, is_traced, log_product, masked_product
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

    def terms(self, x: Tensor) -> list[Tensor]:
        return [x]

    def log_base(self, x: Tensor) -> Tensor | None:
        return None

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

    def _table(self, rows: Rows, n_terms: int, dtype: torch.dtype) -> tuple[Tensor, Any]:
        """The terms side by side, then if NaN is integrated what was observed; and any base."""
        integrates = self.integrates(rows)

        def of_chunk(chunk: Tensor) -> tuple[list[Tensor], Any]:
            x, inside, base = self.screen(
                chunk.type(torch.promote_types(chunk.dtype, dtype)), integrates
            )
            parts = self.terms(x)[:n_terms]
            if (entries := self.log_base(x)) is not None:
                base = (
                    entries.sum(-1) if base is None else base + entries.where(inside, 0.0).sum(-1)
                )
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
        self, log_weights: Tensor, integrates: bool, wide: bool
    ) -> tuple[Linear, int, torch.dtype]:
        """With the number of terms that it reads, and their dtype. `wide` rows are float64."""
        raws = self.constants()
        coefficients, partition = self.compact(*self.natural(**raws))
        lost = None if wide else self._rounding(coefficients, raws)
        weights, offset = self._linear(integrates, coefficients, partition)
        linear = Linear(weights, offset + (log_weights if lost is None else log_weights + lost))
        return linear, len(coefficients), torch.float64 if lost is None else torch.float32

    def bind(self, backend: Any, rows: Rows, log_weights: Tensor) -> Fused | None:
        wide = rows.x.dtype == torch.float64
        linear, n_terms, dtype = self._kernel_linear(log_weights, self.integrates(rows), wide)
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
    def _plain_linear(self, integrates: bool) -> tuple[Tensor, Tensor, bool]:
        weights, offset = self._linear(integrates, *self.natural(**self.constants()))
        return weights, offset.unsqueeze(-1), not all_finite(weights)

    def plain_density(self, rows: Rows) -> Tensor:
        table, base = self._table(rows, self.n_terms, torch.float64)
        if not self.conditional:
            weights, offset, has_zeros = self._plain_linear(self.integrates(rows))
            scores = (log_product(weights, table.T) if has_zeros else weights @ table.T) + offset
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
        if self.predictors():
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
        if self.predictors():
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
