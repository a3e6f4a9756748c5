"""Families that are written one entry at a time, with parameters that broadcast."""

import math
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, distributions

from ..data import Rows
from ..derived import derived
from ..draws import steps_of, table_draws
from ..hooks import Collect, Request, Start
from ..kernels import KERNEL_CHUNKS, Fused, chunk_size, largest_count, select_host
from ..numerics import all_hold, dense, holds_at_ends
from ..parameters import Slot
from .arguments import Argument, Common, placement_of, resolve_batch, resolve_size
from .base import Family, average
from .imputed import refuse_partial_rows

__all__ = ["Columnwise", "Screened", "is_count"]


_FEWEST_TABLE_DRAWS, _MOST_STEPS = 1 << 17, 1 << 16
# Beyond a count of this log-probability, the whole tail is below float64's rounding.
_LOG_NEVER = -48.0


def is_count(x: Tensor) -> Tensor:
    return x.frac().abs_().sub_(x.clamp_max(0)).logical_not()


def _by_column(x: Tensor) -> Tensor:
    """With the rows innermost, formulas vectorise however few the columns are."""
    return dense(x.T).T if x.shape[1] < 16 else x


class Screened(NamedTuple):
    """Rows with a safe value wherever `inside` fails. If it never does, the rest is None.

    `verdict`, `(n,)`, is -inf for a row outside the support, NaN for one with NaN, and else 0.
    """

    x: Tensor
    inside: Any
    verdict: Tensor | None


class Columnwise(Family):
    """Independent columns, or if `joint`, one vector that is observed whole or not at all.

    A subclass writes its formulas on `raws`, by keyword: `log_pdf`, `expected`, `simulate` and
    `curvatures`. This class adds the support, missing values, covariates and marginals.
    """

    joint = branches = False
    # Whether it has counts, which `simulate` draws more slowly than a search of a table.
    draws_by_table = False
    # Completes "A Poisson takes only ...".
    support = "finite values"
    interval = (-math.inf, math.inf)
    torch_class: ClassVar[Any] = None

    def __init__(self, common: Common, *arguments: Argument, event: tuple[int, ...] = ()) -> None:
        axes = 1 + len(event)
        found = (size for argument in arguments for size in argument.sizes(-axes))
        d = resolve_size("n_features", common.get("n_features"), *found)
        if self.joint and d < 2:
            raise ValueError(f"A {type(self).__name__} needs n_features of at least 2.")
        batch = resolve_batch(common.get("batch_shape"), *(one.batch(axes) for one in arguments))
        placement = placement_of(common, *(one.source for one in arguments))
        super().__init__(
            d, batch, **{one.name: one.build(batch, (d, *event), placement) for one in arguments}
        )
        self.missing = common.get("missing", False)

    def log_pdf(self, x: Tensor, **raws: Tensor) -> Tensor:
        """For each entry of the support, `(*batch, n, D)`; if `joint`, with 1 in place of D."""
        raise NotImplementedError

    def expected(self, **raws: Tensor) -> Tensor:
        """The mean of each entry."""
        raise self._lacks("its mean")

    def ends(self, **raws: Tensor) -> tuple[Any, Any]:
        """The least and greatest value of each entry, for a density."""
        return self.interval

    def for_draws(self, **raws: Tensor) -> dict[str, Tensor]:
        """What `simulate` takes, worked out for each model and not for each draw."""
        return raws

    def simulate(self, generator: torch.Generator | None, **raws: Tensor) -> Tensor:
        """One draw for each row of the values."""
        raise self._lacks("draw()")

    @property
    def _title(self) -> str:
        """Its name in messages."""
        return type(self).__name__

    def integrates(self, rows: Rows) -> bool:
        return self.missing or rows.plan.gaps

    def _absent(self, x: Tensor) -> Tensor:
        return x.isnan().all(-1, keepdim=True) if self.joint else x.isnan()

    def _supports_all(self, x: Tensor) -> bool:
        """A quick test for many entries, where the support is an interval or its whole numbers."""
        if self.joint or self.branches:
            return False
        if not self.discrete:
            return holds_at_ends(self.supports, x)
        if (largest := largest_count(x)) == math.inf:
            return False
        return all_hold(self.supports(x.new_tensor([[0], [largest]]).expand(2, x.shape[1])))

    def screen(self, x: Tensor, integrates: bool) -> Screened:
        if self._supports_all(x.detach()) or all_hold(inside := self.supports(x.detach())):
            return Screened(x, None, None)
        bad = ~(inside | self._absent(x)) if integrates else ~inside
        verdict = x.new_zeros(x.shape[0], dtype=torch.float64).masked_fill(bad.any(-1), -torch.inf)
        verdict = verdict.masked_fill((bad & x.isnan()).any(-1), torch.nan)
        return Screened(x.where(inside, self.safe), inside, verdict)

    def screened(self, rows: Rows) -> Screened:
        def compute() -> Screened:
            x, *found = self.screen(rows.x.double(), self.integrates(rows))
            return Screened(_by_column(x), *found)

        return rows.remember((self.token, "screened"), compute)

    # A family with a kernel writes `backend` and `bind`. The `plain_` methods are the torch path.

    def backend(self, rows: Rows) -> Any:
        return None

    def _host_backend(self, rows: Rows) -> Any:
        return (
            None if self.conditional else select_host(rows.x, self.batch_shape.numel(), rows.plan)
        )

    def table_backend(self, rows: Rows) -> Any:
        """For the host's lookups, which give no gradient by x."""
        return None if rows.x.requires_grad else self._host_backend(rows)

    def gapless_backend(self, rows: Rows) -> Any:
        """For the host's kernels that cannot integrate NaN out."""
        return None if self.integrates(rows) else self._host_backend(rows)

    def needs_limits(self, rows: Rows) -> bool:
        """Whether an entry at an end of the support scores a limit, which no kernel takes."""
        return False

    def bind(self, backend: Any, rows: Rows, log_weights: Tensor) -> Fused | None:
        raise NotImplementedError

    def fuses(self, rows: Rows) -> bool:
        return self.backend(rows) is not None

    def fuse(self, rows: Rows, log_weights: Tensor | None = None) -> Fused | None:
        if (backend := self.backend(rows)) is None:
            return None
        log_weights = self._zeros() if log_weights is None else log_weights
        if (fused := self.bind(backend, rows, log_weights)) and not self._has_sums:
            fused.unpack = lambda _: ()
        return fused

    @derived
    def _zeros(self) -> Tensor:
        return torch.zeros(self.batch_shape, dtype=torch.float64, device=self.device)

    @property
    def _has_sums(self) -> bool:
        return bool(self.closed_form) and not self.has_modules

    def fused_width(self, rows: Rows) -> float:
        return self.n_features / KERNEL_CHUNKS

    def width(self, rows: Rows) -> float:
        if self.fuses(rows):
            return self.fused_width(rows) + self.batch_shape.numel() / 16
        return self.plain_width(rows)

    def log_density(self, rows: Rows) -> Tensor:
        return fused.scores() if (fused := self.fuse(rows)) else self.plain_density(rows)

    def examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        if not (self._has_sums and (fused := self.fuse(rows))):
            return super().examine(rows)
        return fused.scores(), partial(fused.sums, plan=rows.plan)

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        if not self._has_sums:
            return ()
        fused = self.fuse(rows)
        return (
            fused.sums(shares, rows.plan) if fused else self.plain_statistics(rows, shares.double())
        )

    def plain_width(self, rows: Rows) -> float:
        return super().width(rows)

    def plain_statistics(self, rows: Rows, shares: Tensor) -> Any:
        raise NotImplementedError

    def plain_density(self, rows: Rows) -> Tensor:
        return self.summed(self.screened(rows), self.raws(rows.given))

    def summed(self, screened: Screened, raws: dict[str, Tensor]) -> Tensor:
        x, inside, verdict = screened
        terms = self.log_pdf(x, **raws)
        return terms.sum(-1) if verdict is None else terms.where(inside, 0.0).sum(-1) + verdict

    def column_sums(self, rows: Rows, shares: Tensor, *terms: Tensor) -> tuple[Tensor, ...]:
        """The weighted count of each column's observed entries, and the sums of terms over them."""
        inside, row = self.screened(rows).inside, shares.unsqueeze(-2)
        if inside is None:
            count = row.sum(-1).expand(*self.batch_shape, self.n_features)
            return count, *((row @ term).squeeze(-2) for term in terms)
        return tuple(
            (row @ term).squeeze(-2)
            for term in (inside.double(), *(t.where(inside, 0.0) for t in terms))
        )

    def sample_moments(
        self, start: Start, shares: Tensor, function: Any = lambda x: x
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each column's count, mean and variance of `function(x)` on the start's sample."""
        rows = start.view(start.sample)
        values = function(self.screened(rows).x)
        centre = values.median(0).values
        count, first, second = self.column_sums(
            rows, shares, values - centre, (values - centre) ** 2
        )
        return count, centre + first / count, (second / count - (first / count) ** 2).clamp_min(0)

    def update(self, request: Request, count: Tensor, **raws: Tensor) -> None:
        """Write the requested raw values within their limits, where `count` has any rows."""
        live, limits = count > request.negligible, self.limits(request.spread)
        for name, raw in raws.items():
            if (slot := self.slots[name]) in request.slots:
                if name in limits:
                    raw = raw.clamp_min(limits[name][0]).clamp_max(limits[name][1])
                slot.write(raw if all_hold(live) else raw.where(live, slot.read()))

    @derived
    def _draw_values(self, given: Tensor | None) -> dict[str, Tensor]:
        return self.for_draws(**self.raws(given))

    @derived
    def _count_steps(self) -> Tensor | None:
        """The distribution functions `(M, D, C)`, if a short table holds all but their rounding."""
        raws, size = self.raws(), 32
        means = self.expected(**raws)
        while size * means.numel() <= _MOST_STEPS:
            counts = torch.arange(size, dtype=torch.float64, device=self.device).unsqueeze(1)
            counts = counts.expand(-1, self.n_features)
            logs = self.log_pdf(counts, **raws).where(self.supports(counts), -torch.inf)
            if means.max() < size and logs[..., -1, :].max() < _LOG_NEVER:
                return steps_of(logs.exp().mT.reshape(-1, self.n_features, size))
            size *= 2
        return None

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        many = index.is_cpu and index.shape[0] * self.n_features >= _FEWEST_TABLE_DRAWS
        if (
            many
            and self.draws_by_table
            and not self.conditional
            and (steps := self._count_steps()) is not None
        ):
            return table_draws(steps, index, generator)
        values, size = self._draw_values(given), chunk_size(index, self.n_features / 2)
        if self.conditional or size >= len(index):
            return self.simulate(generator, **self.pick(values, index))
        dtype = torch.promote_types(self.dtype, torch.float32)
        draws = index.new_empty(len(index), self.n_features, dtype=dtype)
        for own, out in zip(index.split(size), draws.split(size)):
            out.copy_(self.simulate(generator, **self.pick(values, own)))
        return draws

    def positive(self, draws: Tensor) -> Tensor:
        """Draws that stay positive and finite in the model's dtype."""
        limits = torch.finfo(self.dtype)
        return draws.clamp(limits.tiny, limits.max)

    def torch_arguments(self, **raws: Tensor) -> dict[str, Any]:
        return {name: self.slots[name].constraint.to_value(raw) for name, raw in raws.items()}

    def export(self, given: Tensor | None) -> distributions.Distribution | None:
        arguments = self.torch_arguments(**self.raws_by_row(given))
        if self.torch_class is None or not arguments:
            return None
        cast = {k: v.to(self.dtype) if isinstance(v, Tensor) else v for k, v in arguments.items()}
        result = self.torch_class(**cast)
        return result if self.joint else distributions.Independent(result, 1)

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        if self.joint:
            refuse_partial_rows(self._title, rows)
        return average(self.expected(**self.raws(rows.given)), shares, axes)

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        if self.joint or self.has_modules:
            super().narrow(columns, known)
        index, axis = torch.tensor(columns, device=self.device), len(self.batch_shape)
        for slot in self.slots.values():
            slot.rearrange(lambda tensor: tensor.index_select(axis, index))
            slot.event_shape = slot.raw.shape[axis:]
        self.n_features, self.priors = len(columns), {}

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        x = (
            x
            if x.is_floating_point() and x.element_size() > 2
            else x.to(torch.float32 if x.element_size() <= 2 else torch.float64)
        )
        if self._supports_all(x) or not (bad := ~self.supports(x)).any():
            return None
        bad &= ~self._absent(x)
        if self.joint:  # blame the entry that breaks the rule, where one does
            odd = ~self.supports_entries(x)
            bad = bad & (odd | ~odd.any(-1, keepdim=True))
        return bad.expand_as(x), f"A {self._title} takes only {self.support}."

    def supports_entries(self, x: Tensor) -> Tensor:
        """For a joint family, the entries that are not at fault by themselves."""
        return x.isfinite()

    def centres(self) -> Tensor | None:
        slots = self.slots.values()
        if any(not isinstance(slot, Slot) or slot.is_placeholder for slot in slots):
            return None
        means = self.expected(**self.constants())
        return self.embed(means.reshape(-1, self.n_features)).view(*self.batch_shape, -1)
