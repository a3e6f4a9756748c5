"""The base of every distribution: what users call, written once over a few hooks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .data import (
    Data,
    Fields,
    Rows,
    as_rows,
    as_tensor,
    as_weights,
    column_spread,
    to_tensor,
    unpack,
)
from .kernels import Fused, Plan
from .numerics import weighted_total
from .parameters import Information, Slot, as_value
from .statistics import Statistics, add_up

__all__ = ["Finding", "Model", "Request", "Share", "Start"]

M = TypeVar("M", bound="Model")
# The weight with which each model of a batch sees each row, `(*batch, n)`.
Share = Callable[[Rows], Tensor]


@dataclass(slots=True)
class Request:
    """What an M-step may change, and the scales that it needs.

    Attributes:
        slots: the parameters to update.
        spread: each column's units, or 0 where unknown.
        negligible: a model whose count is no larger keeps its values.
    """

    slots: Container[Slot]
    spread: Tensor
    negligible: Tensor | float

    @staticmethod
    def of(slots: Container[Slot], spread: Tensor, n: Tensor | float) -> Request:
        return Request(slots, spread, 1e-15 * n)


@dataclass(slots=True)
class Start:
    """What a start from the data draws on: all the rows, and a sample to cluster."""

    data: Data
    sample: Rows
    request: Request
    generator: torch.Generator
    # Whether the batch holds restarts, which should differ.
    varied: bool = False
    # The outermost mixture's centres, if a search has found them.
    centres: Tensor | None = None
    lloyd_steps: int = 8


class Finding(NamedTuple):
    """A kind of degeneracy in one slot. The tensors are over a family's batch.

    Attributes:
        where: the models that have it.
        windfall: the log-likelihood that each gains by being degenerate beside its siblings.
    """

    kind: str
    slot: Slot
    where: Tensor
    windfall: Tensor


class Model(nn.Module):
    """A distribution, or a batch of them, whose forward pass is the log-probability.

    `x` is `(*rows, n_features)`, or `(N,)` for one feature. Every row meets every model.

    Subclass `Family` for a new distribution. The hooks below take `Rows`, and put the rows on
    the last axis of what they return.
    """

    n_features: int
    batch_shape: torch.Size
    # The number of mixture components that a row chooses among.
    n_latent = 1
    is_leaf = False

    def forward(self, x: Any, *, sample_weight: Any = None, backend: str = "auto") -> Tensor:
        """The log-probability of each row times its weight, `(*rows, *batch_shape)`."""
        rows, shape = self._rows(x, sample_weight, backend)
        scores = self.per_row(self.log_density, rows)
        if rows.weight is not None:
            scores = scores.where(rows.weight != 0, 0.0) * rows.weight
        return self._present(scores, shape)

    def log_prob(self, x: Any, **keywords: Any) -> Tensor:
        """The same as calling the model."""
        return self(x, **keywords)

    @torch.no_grad()
    def sample(self, n: int | tuple[int, ...] = (), *, seed: int | None = None) -> Tensor:
        """Independent draws, `(n, *batch_shape, n_features)`. `n` may be a shape."""
        shape = torch.Size(n if isinstance(n, Iterable) else (n,))
        if any(size < 0 for size in shape):
            raise ValueError(f"The number of draws cannot be negative, but it is {n}.")
        generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        index = torch.arange(self.batch_shape.numel(), device=self.device).repeat(shape.numel())
        draws = self.draw(index, generator).to(self.dtype)
        return draws.view(*shape, *self.batch_shape, self.n_features)

    @torch.no_grad()
    def e_step(
        self, x: Any, *, sample_weight: Any = None, fields: Fields = None, backend: str = "auto"
    ) -> Statistics:
        """The expected sufficient statistics of one batch."""
        rows = self.read_batch(x, sample_weight, fields, backend)
        log_likelihood, sums = self.expect_all([rows])
        n = log_likelihood.new_full((), len(rows)) if rows.weight is None else rows.weight.sum()
        if rows.weight is not None:
            n = n.where((rows.weight >= 0).all(), torch.nan)  # m_step refuses it
        spread = column_spread(rows)
        return Statistics(log_likelihood, n, (n / spread).where(spread > 0, 0.0), sums)

    @torch.no_grad()
    def m_step(self, statistics: Statistics, *, only: Container[Slot] | None = None) -> None:
        """Move each unfrozen parameter that has a closed form to its maximum, in place.

        Statistics with a non-finite log-likelihood are refused on the host, and skipped on a
        device, where asking would wait.
        """
        sound = statistics.usable()
        if sound.is_cpu and not sound:
            raise ValueError(
                "The statistics come from negative weights, or from rows that are NaN, infinite "
                "or of probability 0. Drop those rows; model(x) is not finite at them."
            )
        slots = {slot for slot in self.closed_form_slots() if only is None or slot in only}
        self.maximize(
            statistics.sums,
            Request.of(slots, statistics.spread(), statistics.n.where(sound, torch.inf)),
        )

    @torch.no_grad()
    def as_statistics(self, like: Statistics) -> Statistics:
        """The current values as statistics of the same weight as `like`, to blend with it."""
        return replace(like, sums=self.expected_statistics(like.n.expand(self.batch_shape)))

    def freeze(self: M, *paths: str) -> M:
        """Hold parameters under every trainer, by path: `"components.mean"`. No path holds all."""
        for slot in self.find(*paths):
            slot.raw.requires_grad_(False)
        return self

    def unfreeze(self: M, *paths: str) -> M:
        for slot in self.find(*paths):
            slot.raw.requires_grad_(True)
        return self

    def assign(self: M, path: str, value: Any) -> M:
        """Set one parameter from a value in the shape that it reads back in."""
        slots = self.find(path)
        if len(slots) != 1:
            raise ValueError(f"{path!r} names {len(slots)} parameters; assign them one by one.")
        family = next(family for family in self.families() if slots[0] in family.slots.values())
        name = next(name for name, slot in family.slots.items() if slot is slots[0])
        family.set_value(name, as_value(value, path))
        return self

    @property
    def n_parameters(self) -> int:
        """The degrees of freedom: frozen values and structural zeros do not count."""
        return sum(slot.n_free() for slot in self.find())

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    # The tree.

    def named_slots(self) -> dict[str, Slot]:
        """Each parameter under the attribute path that reads its value."""
        raise NotImplementedError

    def find(self, *paths: str) -> list[Slot]:
        """The slots at or below the given paths; all of them for none."""
        slots = self.named_slots()
        found = [] if paths else list(slots.values())
        for path in paths:
            below = [slot for name, slot in slots.items() if f"{name}.".startswith(f"{path}.")]
            if not below:
                raise ValueError(f"The model has no parameter {path!r}; it has {list(slots)}.")
            found += below
        return found

    def families(self) -> Iterator[Any]:
        """The leaves of the tree."""
        return (module for module in self.modules() if isinstance(module, Model) and module.is_leaf)

    def closed_form_slots(self) -> list[Slot]:
        """The unfrozen slots that an M-step updates."""
        slots = (family.slots[name] for family in self.families() for name in family.closed_form)
        return [slot for slot in slots if not slot.frozen]

    def repeated(
        self: M,
        position: int,
        size: int,
        afresh: bool = False,
        generator: torch.Generator | None = None,
    ) -> M:
        """A copy with one more batch axis. With `afresh`, unfrozen values become placeholders."""
        with torch.inference_mode(False):
            model = copy.deepcopy(self)
        for family in model.families():
            for slot in family.slots.values():
                slot.insert_axis(position, size, family.batch_shape, afresh, generator)
        model._reshape(lambda shape: (*shape[:position], size, *shape[position:]))
        return model

    def keep(self, index: Tensor) -> None:
        """Select along the first batch axis, in place, by an index `(kept, *batch_shape[1:])`."""
        for slot in self.find():
            aligned = index.view(index.shape + (1,) * (slot.raw.ndim - index.ndim))
            slot.rearrange(partial(torch.take_along_dim, indices=aligned, dim=0))
        self._reshape(lambda shape: (len(index), *shape[1:]))

    def _reshape(self, function: Callable[[torch.Size], tuple[int, ...]]) -> None:
        for module in self.modules():
            if isinstance(module, Model):
                module.batch_shape = torch.Size(function(module.batch_shape))

    # Data in, results out.

    def _prepare(self, x: Tensor, weight: Tensor | None, backend: str) -> Rows:
        """Never narrows: float64 rows are scored in float64 by a float32 model too."""
        parameter = next(self.parameters())
        if x.is_floating_point():
            dtype = torch.promote_types(
                x.dtype, torch.promote_types(parameter.dtype, torch.float32)
            )
        else:
            dtype = torch.float64 if x.element_size() > 2 else torch.float32
        if x.is_cuda and x.is_floating_point() and dtype == torch.float32:
            dtype = x.dtype  # the device's kernels read half precision as it is
        if weight is not None:
            weight = weight.to(parameter.device, torch.float64)
        return Rows(x.to(parameter.device).to(dtype), weight, Plan(backend))

    def _rows(self, x: Any, sample_weight: Any, backend: str) -> tuple[Rows, tuple[int, ...]]:
        x, shape = as_rows(as_tensor(x), self.n_features)
        weight = as_weights(sample_weight, shape)
        return self._prepare(x, None if weight is None else to_tensor(weight), backend), shape

    def read_batch(self, batch: Any, sample_weight: Any, fields: Fields, backend: str) -> Rows:
        """One batch in any of its forms, as `Rows`."""
        if sample_weight is not None:
            batch = {"x": batch, "sample_weight": sample_weight}
        x, weight = unpack(batch, fields, self.n_features)
        return self._prepare(to_tensor(x), None if weight is None else to_tensor(weight), backend)

    def per_row(self, hook: Callable[[Rows], Tensor], rows: Rows) -> Tensor:
        parts = [hook(chunk) for chunk in self.chunks([rows])]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def _present(self, result: Tensor, row_shape: tuple[int, ...]) -> Tensor:
        result = result.movedim(-1, 0)
        if result.is_floating_point():
            result = result.to(torch.promote_types(self.dtype, torch.float32))
        return result.contiguous().view((*row_shape, *result.shape[1:]))

    def chunks(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        """The rows in pieces whose temporaries are of bounded size."""
        for rows in blocks:
            yield from rows.chunks(self.width(rows))

    def expect_all(self, blocks: Iterable[Rows]) -> tuple[Tensor, Any]:
        """`expect` added over all rows."""
        return add_up(self.expect(rows, rows.weight) for rows in self.chunks(blocks))

    def points(self, rows: Rows) -> Rows:
        """The rows in `embed`'s space, without their weights."""
        return Rows(self.embed(rows.x), None, rows.plan)

    def start_from(
        self,
        data: Data,
        sample: Rows,
        generator: torch.Generator,
        centres: Tensor | None = None,
        varied: bool = False,
    ) -> None:
        """Set each placeholder from the data, by one partition for each model of the batch."""
        request = Request.of({s for s in self.find() if s.is_placeholder}, data.spread, data.n)
        weights = sample.weights()
        centre = weights @ self.embed(sample.x).double() / weights.sum()
        self.initialize(
            Start(data, sample, request, generator, varied, centres),
            lambda rows: rows.weights().expand(*self.batch_shape, -1),
            centre.expand(*self.batch_shape, -1),
        )

    # Hooks.

    def log_density(self, rows: Rows) -> Tensor:
        """The log-probability of each row under each model, `(*batch, n)`."""
        raise NotImplementedError

    def draw(self, index: Tensor, generator: torch.Generator | None) -> Tensor:
        """One draw, `(n, n_features)`, from each listed model of the flattened batch."""
        raise NotImplementedError(f"{type(self).__name__} does not define draw().")

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        """Sums that add, for rows with weights `(*batch, n)`: tensors, `Moments` or tuples."""
        return ()

    def expected_statistics(self, count: Tensor) -> Any:
        """The mean of `statistics` over `count` draws from each model: its values as sums."""
        if self.closed_form_slots():
            raise NotImplementedError(
                f"{type(self).__name__} does not define expected_statistics()."
            )
        return ()

    def maximize(self, sums: Any, request: Request) -> None:
        """Write the closed-form maximum into the requested slots."""

    def expect(self, rows: Rows, shares: Tensor | None) -> tuple[Tensor, Any]:
        """The E-step: the weighted log-likelihood and `statistics`."""
        weights = rows.weights() if shares is None else shares
        sums = self.statistics(rows, weights.expand(*self.batch_shape, -1))
        return weighted_total(self.log_density(rows), shares), sums

    def bound(self, rows: Rows, shares: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        """Q and the entropy of the latent variables, under the posterior of `other`."""
        q = weighted_total(self.log_density(rows), shares)
        return q, torch.zeros_like(q)

    def initialize(self, start: Start, share: Share, centres: Tensor) -> None:
        """Set the requested slots from rows that lie around `centres`, in `embed`'s space."""
        raise NotImplementedError

    def width(self, rows: Rows) -> int:
        """The numbers that the largest temporary holds for each row."""
        return self.batch_shape.numel() * self.n_features

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        """Which entries of `x` no parameters could support, and the remedy."""
        return None

    def embed(self, x: Tensor) -> Tensor:
        """The rows as points whose distances suit k-means."""
        return x

    def centres(self) -> Tensor | None:
        """The mean of `embed` under each model; None while placeholders decide it."""
        return None

    def fuse(self, rows: Rows, log_weights: Tensor) -> Fused | None:
        """A kernel for a mixture over the last batch axis, if one serves these rows."""
        return None

    def fuses(self, rows: Rows) -> bool:
        """Whether a kernel serves these rows."""
        return False

    def information(self, count: Tensor) -> dict[Slot, Information]:
        """Each slot's complete-data Fisher information, for `count` rows a model."""
        raise NotImplementedError

    def lower_bounds(self, spread: Tensor) -> dict[Slot, Tensor]:
        """The floors of raw values, which keep the likelihood bounded."""
        return {}

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        """What is degenerate, given `count` rows a model."""
        return []
