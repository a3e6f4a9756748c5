"""Independent features that each take one of C categories."""

from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..model import Request
from ..parameters import LONGEST_LOG_STEP, Device, Information, OfLogits, Placement, Simplex, Slot
from .base import Family, Shape, check, either, resolve_batch, resolve_size

__all__ = ["Categorical"]

# More categories than this are embedded as random signs, not one-hot.
_EMBEDDING_SIZE = 16


class Categorical(Family):
    """Independent features with values 0 to C - 1.

    log p(x) = Σⱼ log p[j, xⱼ]

    `probs` or `logits` is `(*batch_shape, n_features, n_categories)`, or `(n_categories,)`.

    >>> Categorical(probs=[0.2, 0.8, 0.0])([0, 1, 2]).exp().detach()
    tensor([0.2000, 0.8000, 0.0000])
    """

    closed_form = ("probs",)

    def __init__(
        self,
        *,
        n_categories: int | None = None,
        n_features: int | None = None,
        probs: Any = None,
        logits: Any = None,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        raw = either(Simplex(), probs=probs, logits=logits)
        if raw is not None and raw.softmax(-1).isnan().any():
            raise ValueError("logits must be below +inf, and not all -inf.")
        shape = () if raw is None else raw.shape
        c = resolve_size("n_categories", n_categories, *shape[-1:], default=None)
        d = resolve_size("n_features", n_features, *shape[-2:-1])
        batch = resolve_batch(batch_shape, shape[:-2])
        placement = Placement.of(dtype, device, probs, logits)
        super().__init__(d, batch, probs=Slot(Simplex(), batch, (d, c), raw, placement, noise=0.5))
        self.n_categories = c

    @classmethod
    def of_weights(
        cls, k: int, weights: Tensor | None, batch: torch.Size, placement: Placement
    ) -> "Categorical":
        """A composite's choice among k parts. Its placeholder is uniform."""
        raw = None if weights is None else check(Simplex(), weights.unsqueeze(-2), "weights")
        choice = cls(logits=torch.zeros(k, device="cpu"), batch_shape=batch)
        choice.slots["probs"] = Slot(Simplex(), batch, (1, k), raw, placement)
        return choice

    @property
    def probs(self) -> Tensor:
        return self.slots["probs"].value()

    @property
    def logits(self) -> Tensor:
        """The log-probabilities."""
        return self.log_probs().to(self.dtype)

    def log_probs(self) -> Tensor:
        return self.slots["probs"].read().log_softmax(-1)

    def _codes(self, x: Tensor) -> Tensor:
        return x.detach().nan_to_num(0.0).clamp(0, self.n_categories - 1).long()

    def _cells(self, x: Tensor) -> Tensor:
        """Each entry's index in the flattened `(n_features, n_categories)` table."""
        starts = torch.arange(self.n_features, device=x.device) * self.n_categories
        return self._codes(x) + starts

    def log_density(self, rows: Rows) -> Tensor:
        x = rows.x
        total = self.log_probs().flatten(-2)[..., self._cells(x)].sum(-1)
        outside = ((x - self._codes(x)).abs() > 0).any(-1)
        return (total + 0 * x.sum(-1)).masked_fill(outside, -torch.inf)  # NaN stays NaN

    def draw(self, index: Tensor, generator: torch.Generator | None) -> Tensor:
        # One sorted sequence of every row's cumulative sums: unlike multinomial, any size works.
        cumulative = self.slots["probs"]().reshape(-1, self.n_categories).cumsum(-1)
        table_rows = torch.arange(len(cumulative), device=index.device)
        steps = (cumulative / cumulative[:, -1:] + 2 * table_rows[:, None]).flatten()
        row = table_rows.view(-1, self.n_features)[index]
        uniform = torch.rand(row.shape, generator=generator, dtype=steps.dtype, device=row.device)
        target = torch.minimum(uniform + 2 * row, (2 * row + 1).double().nextafter(steps[0] * 0))
        return torch.searchsorted(steps, target, right=True) - row * self.n_categories

    def statistics(self, rows: Rows, shares: Tensor) -> Tensor:
        counts = shares.new_zeros(*self.batch_shape, self.n_features * self.n_categories)
        each = shares[..., None].expand(*shares.shape, self.n_features).flatten(-2)
        counts.index_add_(-1, self._cells(rows.x).flatten(), each)
        return counts.unflatten(-1, (self.n_features, self.n_categories))

    def expected_statistics(self, count: Tensor) -> Tensor:
        return count[..., None, None] * self.slots["probs"]()

    def maximize(self, sums: Tensor, request: Request) -> None:
        slot = self.slots["probs"]
        if slot in request.slots:
            slot.assign(sums, sums[..., 0, :].sum(-1) > request.negligible)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str]:
        x = x.double()
        remedy = "recode that column, or raise n_categories"
        return x != self._codes(x), f"The categories are 0 to {self.n_categories - 1}: {remedy}."

    def _embeddings(self) -> Tensor:
        if self.n_categories <= _EMBEDDING_SIZE:
            return torch.eye(self.n_categories, device=self.device)
        generator = torch.Generator().manual_seed(0)
        shape = self.n_categories, _EMBEDDING_SIZE
        return torch.randint(2, shape, generator=generator, device="cpu").to(self.device)

    def embed(self, x: Tensor) -> Tensor:
        return self._embeddings().to(x.dtype)[self._codes(x)].flatten(1)

    def centres(self) -> Tensor | None:
        slot = self.slots["probs"]
        return None if slot.is_placeholder else (slot() @ self._embeddings().double()).flatten(-2)

    def information(self, count: Tensor) -> dict[Slot, Information]:
        slot = self.slots["probs"]
        return {slot: OfLogits(count[..., None, None] * slot(), LONGEST_LOG_STEP)}

    def extra_repr(self) -> str:
        return f"n_categories={self.n_categories}, {super().extra_repr()}"
