"""Finite mixtures."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributions

from .. import grouped
from ..data import Data, Rows
from ..derived import derived
from ..families import Normal
from ..families.arguments import Shape
from ..families.categorical import Choice
from ..hooks import Collect, Finding, Request, Seen, Share, Start
from ..kernels import Fused, select_host
from ..model import Model
from ..numerics import (
    all_finite,
    finite,
    is_traced,
    log_sum_exp,
    may_hold,
    normalize,
    weighted_total,
)
from ..parameters import Device, Information, Slot
from ..statistics import add_up
from .labels import log_evidence
from .partition import partition
from .switch import Switch

__all__ = ["Mixture"]


class Mixture(Switch):
    """A weighted sum of K components.

    p(x) = Σₖ weights[k] pₖ(x)

    With `n_components`, `component` is a template whose copies start afresh, apart from frozen
    values. Without it, the last batch axis of `component` holds the components, or it is a list
    of models of any kinds. A module as `logits` makes the weights depend on `given`.

    >>> import torchem as te
    >>> mixture = Mixture(te.Normal(mean=[[0.0], [4.0]], covariance=1.0), weights=[0.5, 0.5])
    >>> mixture.predict([-1.0, 5.0])
    tensor([0, 1])
    """

    def __init__(
        self,
        component: Model | Sequence[Model],
        n_components: int | None = None,
        *,
        weights: Any = None,
        logits: Any = None,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        components, placement = self._arrange(
            component,
            n_components,
            {"weights": (weights, 1), "logits": (logits, 1)},
            batch_shape,
            device,
            dtype,
        )
        k, batch = self.n_components, self.batch_shape
        self.mixing = Choice(k, batch, placement, weights=weights, logits=logits)
        self.components = components
        self.conditional = self.mixing.conditional or components.conditional

    @property
    def weights(self) -> Any:
        return self.mixing.probs

    @property
    def logits(self) -> Any:
        """The log-weights, or the module that gives them up to a constant."""
        logits = self.mixing.logits
        return logits.squeeze(-2) if isinstance(logits, Tensor) else logits

    def posterior(self, x: Any, *, backend: str = "auto", **aligned: Any) -> Tensor:
        """Each component's probability for each row, `(*rows, *batch_shape, K)`.

        The keywords are those of the forward pass. Weights do not change it. A row of probability 0
        has none: that raises on the host, and gives NaN on a device or under a tracer.
        """
        rows, shape = self.read(x, backend, **aligned)
        posterior = self.per_row(self.responsibilities, rows)
        if may_hold(impossible := posterior.detach().sum(-2, keepdim=True) == 0):
            if posterior.is_cpu and not is_traced():
                raise ValueError(
                    f"Row {int(impossible.nonzero()[0, -1])} has probability 0 under every "
                    "component, so it has no posterior. model(x) is -inf at such rows."
                )
            posterior = posterior.masked_fill(impossible, torch.nan)
        return self.present(posterior, shape)

    @torch.no_grad()
    def predict(self, x: Any, *, backend: str = "auto", **aligned: Any) -> Tensor:
        """The most probable component for each row, `(*rows, *batch_shape)`."""
        rows, shape = self.read(x, backend, **aligned)
        labels = self.per_row(self._most_probable, rows)
        if not is_traced() and labels.numel() and labels.min().item() < 0:
            raise ValueError(
                f"Row {int((labels < 0).nonzero()[0, -1])} has no most probable component: it "
                "holds NaN or inf, or has probability 0 under all of them. Drop or mend that row."
            )
        return self.present(labels, shape)

    def _most_probable(self, rows: Rows) -> Tensor:
        fused = self._fuse(rows)
        peak, labels = fused.nearest() if fused else self.joint(rows).max(-2)
        return labels if all_finite(peak) else labels.where(peak > -torch.inf, -1)

    # The tree.

    def named_slots(self) -> dict[str, Slot]:
        own = {
            name.replace("probs", "weights"): slot
            for name, slot in self.mixing.named_slots().items()
        }
        return own | {
            f"components.{name}": slot for name, slot in self.components.named_slots().items()
        }

    def closed_form_slots(self) -> list[Slot]:
        return self.mixing.closed_form_slots() + self.components.closed_form_slots()

    def leaves(self, spread: Tensor) -> Iterator[tuple[Any, Tensor]]:
        yield self.mixing, spread
        yield from self.components.leaves(spread)

    # Densities.

    @derived
    def log_weights(self) -> Tensor:
        return self.mixing.log_probs().squeeze(-2)

    def _log_choice(self, rows: Rows) -> Tensor:
        """The log-weights and the labels' evidence, `(*batch, K, n)` or with 1 in place of n."""
        log_weights = self.mixing.log_weights(rows.given)
        if rows.labels is None:
            return log_weights
        return log_weights + log_evidence(rows.labels, self.n_components)

    def _may_fuse(self, rows: Rows) -> bool:
        return rows.labels is None and self.components.fuses(rows) and not self.mixing.conditional

    def _fuse(self, rows: Rows) -> Fused | None:
        return self.components.fuse(rows, self.log_weights()) if self._may_fuse(rows) else None

    def joint(self, rows: Rows) -> Tensor:
        """log p(x, k), `(*batch, K, n)`."""
        return self.components.log_density(self.below(rows)) + self._log_choice(rows)

    def responsibilities(self, rows: Rows) -> Tensor:
        """p(k | x), `(*batch, K, n)`."""
        fused = self._fuse(rows)
        return fused.posterior() if fused else normalize(self.joint(rows))[1]

    def fuses(self, rows: Rows) -> bool:
        return self.components.fuses(rows)

    def width(self, rows: Rows) -> float:
        k = self.components.batch_shape.numel()
        if self.components.n_latent == 1 and self._may_fuse(rows):
            # The result need not be cached.
            return self.batch_shape.numel() // 16 + self.components.fused_width(rows)
        # With many columns, a chunk's fixed cost outweighs keeping its scores in cache.
        return max(self.components.width(rows), k / min(max(4, self.n_features / 4), 32))

    def log_density(self, rows: Rows) -> Tensor:
        if torch.compiler.is_compiling() and rows.labels is None and not self.conditional:
            result = self.components.compiled_log_sum(rows, self.log_weights)
            return log_sum_exp(self.joint(rows)) if result is None else result
        fused = self._fuse(rows)
        return fused.log_sum() if fused else log_sum_exp(self.joint(rows))

    def log_tails(self, rows: Rows) -> tuple[Tensor, Tensor]:
        choice = self._log_choice(rows)
        lower, upper = (
            log_sum_exp(tail + choice) for tail in self.components.log_tails(self.below(rows))
        )
        return lower, upper

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        chosen = self.mixing.generate(index, generator, given)[:, 0]
        return self.components.generate(
            chosen.add_(index, alpha=self.n_components), generator, given
        )

    def export(self, given: Tensor | None) -> distributions.Distribution | None:
        if (components := self.components.export(given)) is None:
            return None
        logits = self.mixing.raws_by_row(given)["probs"].squeeze(-2).to(self.dtype)
        return distributions.MixtureSameFamily(distributions.Categorical(logits=logits), components)

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        posterior = self.responsibilities(rows) * shares.unsqueeze(-2)
        return self.components.fill(self.below(rows), posterior, axes)

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        if known is not None:
            slot = self.mixing.slots["probs"]
            logits = self.joint(known)[0].movedim(-1, 0).log_softmax(-1).unsqueeze(-2)
            slot.rearrange(lambda tensor: tensor.expand(logits.shape).contiguous())
            slot.write(logits)
        self.components.narrow(columns, known)
        self.n_features = len(columns)
        self.conditional = self.mixing.conditional or self.components.conditional

    # EM.

    def _examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        scores, collect = self.components.examine(self.below(rows))
        log_density, posterior = normalize(scores + self._log_choice(rows))

        def sums(shares: Tensor | None) -> Any:
            weights = posterior if shares is None else posterior * shares.unsqueeze(-2)
            return weights.sum(-1).unsqueeze(-2), collect(weights)

        return log_density, sums

    def examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        if not (fused := self._fuse(rows)):
            return self._examine(rows)
        return fused.log_sum(), lambda shares: self._expect_fused(fused, rows, shares)[1]

    def expect(self, rows: Rows, shares: Tensor | None) -> tuple[Tensor, Any]:
        if fused := self._fuse(rows):
            return self._expect_fused(fused, rows, shares)
        log_density, collect = self._examine(rows)
        return weighted_total(log_density, shares), collect(shares)  # type: ignore[arg-type]

    def expect_groups(self, rows: Rows) -> tuple[Tensor, Any] | None:
        gaussian = isinstance(self.components, Normal) and self._may_fuse(rows) and rows.x.is_cpu
        if not gaussian or not select_host(rows.x, self.n_components, rows.plan):
            return None
        ordered, ends = grouped.in_order(rows, self.batch_shape.numel())
        fused: Any = self._fuse(ordered)
        fused.ends = ends
        result = fused.expect(ordered.weight, rows.plan)
        return result and (result[0], (result[1].unsqueeze(-2), result[2]))

    def _expect_fused(self, fused: Fused, rows: Rows, shares: Tensor | None) -> tuple[Tensor, Any]:
        """Rows that overflow the kernel's float32 take the torch path."""
        if result := fused.expect(shares, rows.plan):
            return result[0], (result[1].unsqueeze(-2), result[2])
        rows = rows.but(plan=replace(rows.plan, backend="torch"))
        chunks = rows.chunks(self.width(rows))
        weights = [None] * len(chunks) if shares is None else shares.split(len(chunks[0]), -1)
        return add_up(self.expect(chunk, weight) for chunk, weight in zip(chunks, weights))

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        return self.expect(rows, shares)[1]

    def _counts(self, count: Tensor) -> Tensor:
        """Each component's part of a count; an even one where that depends on the rows."""
        if self.mixing.conditional:
            return (count / self.n_components).unsqueeze(-1).expand(*count.shape, self.n_components)
        return count.unsqueeze(-1) * self.log_weights().exp()

    def expected_statistics(self, count: Tensor) -> Any:
        counts = self._counts(count)
        return counts.unsqueeze(-2), self.components.expected_statistics(counts)

    def maximize(self, sums: Any, request: Request) -> None:
        self.mixing.maximize(sums[0], request)
        self.components.maximize(sums[1], request)

    def bound(self, rows: Rows, shares: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        if isinstance(other, Tensor):
            posterior, inner = other, self.components
        else:
            with torch.no_grad():
                posterior, inner = other.responsibilities(rows), other.components
        weights = posterior * shares.unsqueeze(-2)
        q, entropy = self.components.bound(self.below(rows), weights, inner)
        q = (q + weighted_total(self._log_choice(rows), weights)).sum(-1)
        surprise = -posterior.where(posterior > 0, 1.0).double().log()
        return q, entropy.sum(-1) + (weights * surprise).sum((-2, -1))

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        counts, below = self._counts(count), None
        if seen is not None:
            shares = self.responsibilities(seen.rows) * seen.shares.unsqueeze(-2)
            below = Seen(self.below(seen.rows), shares, seen.memo)
            counts = shares.sum(-1) if self.mixing.conditional else counts
        return self.mixing.information(count, seen) | self.components.information(
            counts.clamp_min(1e-300), below
        )

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        slot, counts = self.mixing.find()[0], self._counts(count)
        if slot not in self.mixing.closed_form_slots() or self.mixing.priors:
            # The weights then say little of what the components hold.
            shares = data.ranks.total(self.expect_all(data)[1][0]).squeeze(-2)
            counts = count.unsqueeze(-1) * finite(shares / shares.sum(-1, keepdim=True))
        return self._findings(slot, count, counts, data)

    # The start.

    def initialize(self, start: Start, share: Share) -> None:
        divided, counts = partition(self, start, share)
        if (gate := self.mixing.predictors().get("probs")) is None:
            self.mixing.maximize(counts.unsqueeze(-2), start.request)
        else:
            logits = (counts / counts.sum(-1, keepdim=True)).clamp_min(1e-6).log()
            gate.start_at(logits, start.request.slots, start.view(start.sample).given)
        self.components.initialize(start.below(self.below, start.request.spread), divided)

    def centres(self) -> Tensor | None:
        centres = None if self.conditional else self.components.centres()
        return None if centres is None else (self.mixing.log_probs().exp() @ centres).squeeze(-2)

    def extra_repr(self) -> str:
        return f"n_components={self.n_components}"
