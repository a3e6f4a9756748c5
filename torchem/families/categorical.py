"""Independent features that each take one of C categories."""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ..data import Rows
from ..derived import derived
from ..draws import steps_of, table_draws
from ..hooks import Request, Seen
from ..kernels import Fused
from ..parameters import LONGEST_LOG_STEP, Information, OfLogits, Placement, Simplex, Slot
from ..priors import Conjugate, Prior
from .arguments import Argument, Common, Reading, resolve_size
from .base import Family, average
from .columnwise import Columnwise, is_count
from .tables import cells_of

__all__ = ["Categorical", "Choice"]

# More categories than this are embedded as random signs, not one-hot.
_EMBEDDING_SIZE = 16


class Categorical(Columnwise):
    """Independent features with values 0 to C - 1.

    log p(x) = Σⱼ log p[j, xⱼ]

    `probs` or `logits` is `(*batch_shape, n_features, n_categories)`, or `(n_categories,)`.

    >>> Categorical(probs=[0.2, 0.8, 0.0])([0, 1, 2]).exp().detach()
    tensor([0.2000, 0.8000, 0.0000])
    """

    closed_form, discrete, torch_class = ("probs",), True, torch.distributions.Categorical
    probs = Reading()

    def __init__(
        self,
        *,
        n_categories: int | None = None,
        probs: Any = None,
        logits: Any = None,
        **common: Unpack[Common],
    ) -> None:
        argument = Argument(Simplex(), {"probs": probs, "logits": logits})
        if argument.raw is not None and argument.raw.softmax(-1).isnan().any():
            raise ValueError("logits must be below +inf, and not all -inf.")
        found = argument.sizes()
        if isinstance(argument.source, nn.Module):  # it returns every column's table
            found = tuple(size // (common.get("n_features") or 1) for size in found)
        c = resolve_size("n_categories", n_categories, *found, default=None)
        super().__init__(common, argument, event=(c,))
        self.n_categories = c

    @property
    def logits(self) -> Any:
        """The log-probabilities, or the module that gives the logits."""
        slot = self.slots["probs"]
        if getattr(slot, "keyword", None) == "logits":
            return slot.module
        return self.probs.log() if self.has_modules else self.log_probs().to(self.dtype)

    @derived
    def log_probs(self) -> Tensor:
        return self.constants()["probs"].log_softmax(-1)

    def supports(self, x: Tensor) -> Tensor:
        return is_count(x) & (x < self.n_categories)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        remedy = "recode that column, or raise n_categories"
        found = super().unsupported(x)
        return found and (found[0], f"The categories are 0 to {self.n_categories - 1}: {remedy}.")

    def _cells(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Each entry's index in the flattened table, or just past it if unobserved; the verdict."""

        def compute() -> tuple[Tensor, Tensor]:
            x, inside, verdict = self.screen(rows.x, self.integrates(rows))
            cells = x.long() + torch.arange(self.n_features, device=x.device) * self.n_categories
            spare = self.n_features * self.n_categories
            zeros = 0 * x.sum(-1)  # through x, so that scores have a gradient by it
            return (
                (cells, zeros) if verdict is None else (cells.where(inside, spare), verdict + zeros)
            )

        return rows.remember((self.token, "cells"), compute)

    backend = Columnwise.table_backend

    def bind(self, backend: Any, rows: Rows, log_weights: Tensor) -> Fused:
        cells = cells_of(self, rows, lambda x: (x, self.n_categories, None))
        return cells.fuse(backend, self.log_probs(), log_weights, lambda counts: counts)

    def plain_width(self, rows: Rows) -> float:
        k = self.batch_shape.numel()
        return (
            k * self.n_features * self.n_categories
            if self.conditional
            else k * self.n_features / 16
        )

    @derived
    def _flat_table(self, given: Tensor | None) -> Tensor:
        """Each column's log-probabilities side by side, and then 0 for a gap."""
        return nn.functional.pad(self.raws(given)["probs"].log_softmax(-1).flatten(-2), (0, 1))

    def plain_density(self, rows: Rows) -> Tensor:
        cells, verdict = self._cells(rows)
        table = self._flat_table(rows.given)
        if self.conditional:
            return table.gather(-1, cells.expand(*self.batch_shape, -1, -1)).sum(-1) + verdict
        by_column = cells.T.reshape(-1).expand(*self.batch_shape, -1)
        terms = table.squeeze(-2).gather(-1, by_column)
        return terms.unflatten(-1, (self.n_features, len(rows))).sum(-2) + verdict

    def plain_statistics(self, rows: Rows, shares: Tensor) -> Any:
        counts = shares.new_zeros(*self.batch_shape, self.n_features * self.n_categories + 1)
        each = shares[..., None].expand(*shares.shape, self.n_features).flatten(-2)
        counts = counts.scatter_add(-1, self._cells(rows)[0].flatten().expand_as(each), each)
        return counts[..., :-1].unflatten(-1, (self.n_features, self.n_categories))

    def expected_statistics(self, count: Tensor) -> Any:
        return () if self.has_modules else count[..., None, None] * self.slots["probs"]()

    def absorbs_prior(self, name: str) -> bool:
        return name not in self.priors or isinstance(self.priors[name], Conjugate)

    def anchors(self, count: float) -> dict[str, Prior]:
        if self.has_modules:
            return super().anchors(count)
        counts = count * self.slots["probs"]()
        return {"probs": Conjugate(counts, None, counts.new_zeros(()))}

    def maximize(self, sums: Tensor, request: Request) -> None:
        slot = self.slots["probs"]
        if slot in request.slots:
            if isinstance(prior := self.priors.get("probs"), Conjugate):
                sums = sums + prior.pseudo_counts(slot)
            count = sums.sum(-1, keepdim=True)
            self.update(request, count, probs=(sums / count).log())

    def curvatures(self, probs: Tensor) -> dict[str, Tensor]:
        p, c = probs.softmax(-1), self.n_categories
        return {"probs": p * (1 - p) * (c / max(c - 1, 1))}

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        if self.has_modules:
            return super().information(count, seen)
        slot = self.slots["probs"]
        return {slot: OfLogits(count[..., None, None] * slot(), LONGEST_LOG_STEP)}

    def tails(self, x: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        reached = torch.arange(self.n_categories, device=x.device) <= x[..., None]
        p = probs.softmax(-1)
        lower, upper = (p * reached).sum(-1), (p * ~reached).sum(-1)
        return tuple(t.clamp_min(1e-300).log().where(t > 0, -torch.inf) for t in (lower, upper))  # type: ignore[return-value]

    @derived
    def _steps(self, index: Tensor | None, given: Tensor | None) -> Tensor:
        """The distribution functions of every model, or of each row's."""
        raws = self.constants() if index is None else self.raws_at(index, given)
        return steps_of(raws["probs"].softmax(-1).reshape(-1, self.n_features, self.n_categories))

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        if not self.conditional:
            return table_draws(self._steps(None, None), index, generator)
        every = torch.arange(len(index), device=index.device)
        return table_draws(self._steps(index, given), every, generator)

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        probs = average(self.raws(rows.given)["probs"].softmax(-1).flatten(-2), shares, axes)
        peak, modes = probs.unflatten(-1, (self.n_features, -1)).max(-1)
        return modes + 0 * peak  # NaN for a row of probability 0

    def _embeddings(self) -> Tensor:
        if self.n_categories <= _EMBEDDING_SIZE:
            return torch.eye(self.n_categories, device=self.device)
        generator = torch.Generator().manual_seed(0)
        shape = self.n_categories, _EMBEDDING_SIZE
        return torch.randint(2, shape, generator=generator, device="cpu").to(self.device)

    def embed(self, x: Tensor) -> Tensor:
        codes = x.nan_to_num(0.0).clamp(0, self.n_categories - 1).long()
        return (self._embeddings().to(x.dtype)[codes] + 0 * x[..., None]).flatten(1)

    def centres(self) -> Tensor | None:
        slot = self.slots["probs"]
        if self.has_modules or slot.is_placeholder:
            return None
        return (slot() @ self._embeddings().double()).flatten(-2)

    def extra_repr(self) -> str:
        return f"n_categories={self.n_categories}, {super().extra_repr()}"


class Choice(Categorical):
    """A composite's choice among k parts. Its placeholder is uniform, and it has no column axis."""

    def __init__(self, k: int, batch: torch.Size, placement: Placement, **forms: Any) -> None:
        argument = Argument(Simplex(), forms, noise=0.0)
        if argument.raw is not None:
            argument.raw = argument.raw.unsqueeze(-2)
        Family.__init__(self, 1, batch, probs=argument.build(batch, (1, k), placement))
        self.n_categories = k

    @derived
    def log_weights(self, given: Tensor | None) -> Tensor:
        """`(*batch, k, n)`, or with 1 in place of n."""
        slot = self.slots["probs"]
        return (slot.read() if isinstance(slot, Slot) else slot(given).squeeze(-2)).mT.log_softmax(
            -2
        )

    def user_value(self, name: str) -> Tensor:
        value = super().user_value(name)
        return value.squeeze(-2) if name == "probs" else value

    def set_value(self, name: str, value: Tensor) -> None:
        super().set_value(name, torch.atleast_1d(value).unsqueeze(-2) if name == "probs" else value)

    def try_prior(self, name: str, prior: Prior) -> None:
        if isinstance(prior, Conjugate):
            prior.counts, prior.constant = prior.counts.unsqueeze(-2), prior.constant.unsqueeze(-1)
        super().try_prior(name, prior)

    def anchors(self, count: float) -> dict[str, Prior]:
        return super().anchors(count * self.n_categories)
