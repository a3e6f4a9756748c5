"""What a model implements. Hooks take `Rows`, and put the rows on the last axis of results."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .data import Data, Rows
from .kernels import Fused
from .numerics import weighted_total
from .parameters import Information, Slot

__all__ = ["Collect", "Finding", "Hooks", "Request", "Seen", "Share", "Start", "View"]

# The weight with which each model of a batch sees each row of the data, `(*batch, n)`.
Share = Callable[[Rows], Tensor]
# From a composite's rows to those of one of its parts.
View = Callable[[Rows], Rows]
# From weights `(*batch, n)` to the statistics of rows that have been scored.
Collect = Callable[[Tensor], Any]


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
    # The centres that a search has found, by the mixture or HMM that they are for.
    centres: dict[Any, Tensor] | None = None
    lloyd_steps: int = 8
    # From the data's rows, which a `Share` takes, to the model's own.
    view: View = lambda rows: rows

    def below(self, view: View, spread: Tensor) -> Start:
        """The start of a part."""
        request = replace(self.request, spread=spread)
        return replace(self, request=request, view=lambda rows: view(self.view(rows)))


@dataclass(slots=True)
class Seen:
    """A sample of rows, whose weights `(*batch, n)` add up to those of the whole data.

    `memo` keeps what is slow to measure. `length` is that of `Data`.
    """

    rows: Rows
    shares: Tensor
    memo: dict[Any, Any] = field(default_factory=dict)
    length: float = 1.0

    def expire(self) -> None:
        """Drop the information by slot, which depends on the values. A design matrix stays."""
        self.memo = {key: kept for key, kept in self.memo.items() if not isinstance(kept, dict)}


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


def _new_token() -> int:
    return uuid.uuid4().int >> 66


class Hooks(nn.Module):
    """The methods that `Model`'s calls and the trainers are written over."""

    n_features: int
    batch_shape: torch.Size
    # The number of mixture components that a row chooses among, and that `labels` name.
    n_latent, n_labels = 1, 0
    # Whether a value depends on `given`.
    conditional = False
    # Whether it has probabilities, not a density.
    discrete = False
    is_leaf = False
    # Whether its rows are the steps of sequences.
    sequential = False
    # Whether its hooks may branch on the data's values.
    branches = False

    def __init__(self) -> None:
        super().__init__()
        # Keys what rows remember for this model and its copies.
        self.token = _new_token()

    def __getstate__(self) -> dict[str, Any]:
        """Without what `derived.keeping` holds."""
        return {name: value for name, value in super().__getstate__().items() if name != "_kept"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "token" in state else {**state, "token": _new_token()})

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {what}.")

    # The tree.

    def named_slots(self) -> dict[str, Slot]:
        """Each parameter under the attribute path that reads its value."""
        raise NotImplementedError

    def closed_form_slots(self) -> list[Slot]:
        """The unfrozen slots that an M-step updates."""
        raise NotImplementedError

    def leaves(self, spread: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """Each family, with the units of its own columns."""
        raise NotImplementedError

    # Densities and draws.

    def log_density(self, rows: Rows) -> Tensor:
        """The log-probability of each row under each model, `(*batch, n)`."""
        raise NotImplementedError

    def log_tails(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """log P(X ≤ x) and log P(X > x) for one feature, each `(*batch, n)`."""
        raise self._lacks("a distribution function, which censoring needs")

    def draw(self, index: Tensor, generator: torch.Generator | None) -> Tensor:
        """One draw, `(n, n_features)`, from each listed model of the flattened batch."""
        raise self._lacks("draw()")

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        """`draw`, with one row of covariates for each draw."""
        return self.draw(index, generator)

    def export(self, given: Tensor | None) -> Distribution | None:
        """torch's own form, if it has one, with batch `(*batch)` or, if given, `(n, *batch)`."""
        return None

    # Missing values.

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        """The best guess at every entry, `(*batch[:axes], n, n_features)`.

        `shares`, `(*batch, n)`, are the posterior over the batch's later axes.
        """
        raise self._lacks("imputation")

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        """Become the distribution of `columns`, in place.

        To condition on the others, `known` holds their values, with NaN in `columns`. The first
        batch axis is then of size 1, and a slot that differs between the rows puts them there.
        """
        raise self._lacks("marginals of some columns")

    # EM.

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        """Sums that add, for rows with weights `(*batch, n)`: tensors, `Moments` or tuples."""
        return ()

    def examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        """`log_density` and `statistics` together, for a model in which they share work."""
        return self.log_density(rows), partial(self.statistics, rows)

    def expect(self, rows: Rows, shares: Tensor | None) -> tuple[Tensor, Any]:
        """The E-step: the weighted log-likelihood and `statistics`."""
        scores, collect = self.examine(rows)
        weights = rows.weights() if shares is None else shares
        return weighted_total(scores, shares), collect(weights.expand(*self.batch_shape, -1))

    def expect_groups(self, rows: Rows) -> tuple[Tensor, Any] | None:
        """`expect` for rows with groups, if a kernel serves them."""
        return None

    def expected_statistics(self, count: Tensor) -> Any:
        """The mean of `statistics` over `count` draws from each model: its values as sums."""
        if self.closed_form_slots():
            raise self._lacks("expected_statistics()")
        return ()

    def maximize(self, sums: Any, request: Request) -> None:
        """Write the closed-form maximum into the requested slots."""

    def bound(self, rows: Rows, shares: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        """Q and the entropy of the latent variables, under the posterior of `other`."""
        q = weighted_total(self.log_density(rows), shares)
        return q, torch.zeros_like(q)

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        """Each slot's complete-data Fisher information, for `count` rows a model."""
        raise NotImplementedError

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        """What is degenerate, given `count` rows a model."""
        return []

    # The start.

    def initialize(self, start: Start, share: Share) -> None:
        """Set the requested slots from the data."""
        raise NotImplementedError

    def embed(self, x: Tensor) -> Tensor:
        """The rows as points whose distances suit k-means."""
        return x

    def centres(self) -> Tensor | None:
        """The mean of `embed` under each model; None while placeholders decide it."""
        return None

    # The data.

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        """Which entries of `x` no parameters could support, and the remedy."""
        return None

    def impossible(self, rows: Rows) -> Tensor:
        """The rows that some model of the batch cannot score, `(n,)`."""
        return ~self.log_density(rows).isfinite().reshape(-1, len(rows)).all(0)

    def tolerates(self, x: Tensor) -> Tensor:
        """Which entries of `x` may be NaN or infinite, as they are."""
        return torch.zeros_like(x, dtype=torch.bool)

    def measured(self, x: Tensor) -> Tensor:
        """The `n_measured` columns in whose units the floors are set."""
        return x

    @property
    def n_measured(self) -> int:
        return self.n_features

    # Speed and memory.

    def width(self, rows: Rows) -> float:
        """The numbers that the largest temporary holds for each row."""
        return self.batch_shape.numel() * self.n_features

    def fused_width(self, rows: Rows) -> float:
        """`width` when `fuse` serves a mixture, which then stores no scores."""
        return self.width(rows)

    def fuse(self, rows: Rows, log_weights: Tensor | None = None) -> Fused | None:
        """A kernel for a mixture over the last batch axis, if one serves these rows."""
        return None

    def compiled_log_sum(self, rows: Rows, log_weights: Callable[[], Tensor]) -> Tensor | None:
        """That kernel's log-density as an operator, under `torch.compile`."""
        return None

    def fuses(self, rows: Rows) -> bool:
        """Whether a kernel serves these rows."""
        return False
