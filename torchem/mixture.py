"""Finite mixtures."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .data import Data, Rows
from .families import Categorical, Normal
from .families.base import Shape, resolve_batch, resolve_size
from .kernels import Fused, Plan
from .kmeans import Metric, kmeans
from .model import Finding, Model, Request, Share, Start
from .numerics import log_sum_exp, normalize, weighted_total
from .parameters import Device, Information, Placement, Slot, as_value
from .statistics import add_up

__all__ = ["GaussianMixture", "Mixture"]

# A component with less than this share of one row is empty.
_EMPTY = 0.01


class Mixture(Model):
    """A weighted sum of K components.

    p(x) = Σₖ weights[k] pₖ(x)

    With `n_components`, `component` is a template whose copies start afresh, apart from frozen
    values. Without it, the last batch axis of `component` holds the components.

    >>> mixture = Mixture(Normal(mean=[[0.0], [4.0]], covariance=1.0), weights=[0.5, 0.5])
    >>> mixture.predict([-1.0, 5.0])
    tensor([0, 1])
    """

    def __init__(
        self,
        component: Model,
        n_components: int | None = None,
        *,
        weights: Any = None,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(component, Model):
            raise TypeError(
                f"component must be a torchem model such as Normal(), not {component!r}."
            )
        if n_components is not None:
            k = resolve_size("n_components", n_components)
            component = component.repeated(len(component.batch_shape), k, afresh=True)
        elif not component.batch_shape:
            raise ValueError("Give n_components, or a component whose last batch axis holds them.")
        k, own = component.batch_shape[-1], component.batch_shape[:-1]
        weights = as_value(weights, "weights")
        if weights is not None and weights.shape[-1:] != (k,):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but there are {k} components."
            )
        batch = resolve_batch(batch_shape, own, () if weights is None else weights.shape[:-1])
        if batch[len(batch) - len(own) :] != own:
            raise ValueError(f"The component's batch axes {tuple(own)} must end {tuple(batch)}.")
        for size in reversed(batch[: len(batch) - len(own)]):
            component = component.repeated(0, size)
        placement = component.find()[0].placement
        if dtype is not None or device is not None:
            placement = Placement.of(
                dtype or placement.dtype, placement.device if device is None else device
            )
            for slot in component.find():
                slot.place(*placement)
        self.n_features, self.batch_shape, self.n_components = component.n_features, batch, k
        self.n_latent = k * component.n_latent
        self.mixing = Categorical.of_weights(k, weights, batch, placement)
        self.components = component

    @property
    def weights(self) -> Tensor:
        return self.mixing.probs.squeeze(-2)

    def posterior(self, x: Any, *, sample_weight: Any = None, backend: str = "auto") -> Tensor:
        """Each component's probability for each row, `(*rows, *batch_shape, K)`.

        It is all zeros for a row of probability 0. Weights do not change it.
        """
        rows, shape = self._rows(x, sample_weight, backend)
        return self._present(self.per_row(self.responsibilities, rows), shape)

    @torch.no_grad()
    def predict(self, x: Any, *, sample_weight: Any = None, backend: str = "auto") -> Tensor:
        """The most probable component for each row, `(*rows, *batch_shape)`."""
        rows, shape = self._rows(x, sample_weight, backend)

        def most_probable(chunk: Rows) -> Tensor:
            fused = self._fuse(chunk)
            peak, labels = fused.nearest() if fused else self.joint(chunk).max(-2)
            return labels.where(peak > -torch.inf, -1)

        labels = self.per_row(most_probable, rows)
        if labels.numel() and labels.min() < 0:
            raise ValueError(
                f"Row {int((labels < 0).nonzero()[0, -1])} has no most probable component: it "
                "holds NaN or inf, or has probability 0 under all of them. Drop or mend that row."
            )
        return self._present(labels, shape)

    def named_slots(self) -> dict[str, Slot]:
        below = {f"components.{name}": slot for name, slot in self.components.named_slots().items()}
        return {"weights": self.mixing.slots["probs"], **below}

    def assign(self, path: str, value: Any) -> Any:
        if path.rpartition(".")[2] == "weights":
            weights: Any = as_value(value, path)
            value = torch.atleast_1d(weights).unsqueeze(-2)
        return super().assign(path, value)

    def log_weights(self) -> Tensor:
        return self.mixing.log_probs().squeeze(-2)

    def _fuse(self, rows: Rows) -> Fused | None:
        return self.components.fuse(rows, self.log_weights()) if self.fuses(rows) else None

    def joint(self, rows: Rows) -> Tensor:
        """log p(x, k), `(*batch, K, n)`."""
        return self.components.log_density(rows) + self.mixing.log_probs().mT

    def responsibilities(self, rows: Rows) -> Tensor:
        """p(k | x), `(*batch, K, n)`."""
        fused = self._fuse(rows)
        return fused.posterior() if fused else normalize(self.joint(rows))[1]

    def fuses(self, rows: Rows) -> bool:
        return self.components.fuses(rows)

    def width(self, rows: Rows) -> int:
        if self.components.is_leaf and self.fuses(rows):
            return self.batch_shape.numel() // 16  # only the result, which need not be cached
        return self.components.width(rows)

    def log_density(self, rows: Rows) -> Tensor:
        fused = self._fuse(rows)
        return fused.log_sum() if fused else log_sum_exp(self.joint(rows))

    def draw(self, index: Tensor, generator: torch.Generator | None) -> Tensor:
        chosen = self.mixing.draw(index, generator)[:, 0]
        return self.components.draw(index * self.n_components + chosen, generator)

    def expect(self, rows: Rows, shares: Tensor | None) -> tuple[Tensor, Any]:
        if fused := self._fuse(rows):
            if result := fused.expect(shares, rows.plan):
                return result[0], (result[1].count.unsqueeze(-2), result[1])
            return self._expect_in_torch(rows, shares)
        log_density, posterior = normalize(self.joint(rows))
        if shares is not None:
            posterior = posterior * shares.unsqueeze(-2)
        sums = posterior.sum(-1).unsqueeze(-2), self.components.statistics(rows, posterior)
        return weighted_total(log_density, shares), sums

    def _expect_in_torch(self, rows: Rows, shares: Tensor | None) -> tuple[Tensor, Any]:
        """`expect` for rows that overflowed the kernel's float32."""
        rows = Rows(rows.x, None, Plan("torch"))
        chunks = rows.chunks(self.width(rows))
        weights = [None] * len(chunks) if shares is None else shares.split(len(chunks[0]), -1)
        return add_up(self.expect(chunk, weight) for chunk, weight in zip(chunks, weights))

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        return self.expect(rows, shares)[1]

    def expected_statistics(self, count: Tensor) -> Any:
        counts = self.mixing.expected_statistics(count)
        return counts, self.components.expected_statistics(counts.squeeze(-2))

    def maximize(self, sums: Any, request: Request) -> None:
        self.mixing.maximize(sums[0], request)
        self.components.maximize(sums[1], request)

    def bound(self, rows: Rows, shares: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        if isinstance(other, Tensor):
            posterior, inner = other, self.components
        else:
            with torch.no_grad():
                posterior, inner = other.responsibilities(rows), other.components
        shares = shares.unsqueeze(-2)
        weights = posterior * shares
        q, entropy = self.components.bound(rows, weights, inner)
        q = q.sum(-1) + weighted_total(self.log_weights(), weights.sum(-1))
        surprise = -posterior.where(posterior > 0, 1.0).double().log()
        return q, entropy.sum(-1) + (weights * surprise).sum((-2, -1))

    def initialize(self, start: Start, share: Share, centres: Tensor) -> None:
        components, k = self.components, self.n_components
        sample, weights = self.points(start.sample), share(start.sample)
        metric, given = Metric.of(sample, self.batch_shape, start.varied), components.centres()
        if given is None:
            given = start.centres
        centres = kmeans(sample, weights, k, metric, start) if given is None else given

        def divided(rows: Rows) -> Tensor:
            labels, weight = metric.nearest(self.points(rows), centres), share(rows)
            empty = weight.new_zeros(*self.batch_shape, k, len(rows))
            return empty.scatter_(-2, labels.unsqueeze(-2), weight.unsqueeze(-2))

        counts = weights.new_zeros(*self.batch_shape, k)
        counts.scatter_add_(-1, metric.nearest(sample, centres), weights)
        if given is not None:  # EM decides whether a given component with no nearest rows lives
            counts += counts.sum(-1, keepdim=True) / len(sample)
        self.mixing.maximize(counts.unsqueeze(-2), start.request)
        components.initialize(replace(start, centres=None), divided, centres)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        return self.components.unsupported(x)

    def embed(self, x: Tensor) -> Tensor:
        return self.components.embed(x)

    def centres(self) -> Tensor | None:
        centres = self.components.centres()
        return None if centres is None else (self.mixing.log_probs().exp() @ centres).squeeze(-2)

    def information(self, count: Tensor) -> dict[Slot, Information]:
        counts = (count.unsqueeze(-1) * self.log_weights().exp()).clamp_min(1e-300)
        return {**self.mixing.information(count), **self.components.information(counts)}

    def lower_bounds(self, spread: Tensor) -> dict[Slot, Tensor]:
        return self.components.lower_bounds(spread)

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        slot = self.mixing.slots["probs"]
        shares = slot().squeeze(-2)
        if slot.frozen:  # the weights then say nothing of what the components hold
            shares = self.expect_all(data)[1][0].squeeze(-2) / data.n
        counts = count.unsqueeze(-1) * shares
        empty = counts < _EMPTY * data.row_weight
        below = self.components.diagnose(counts.masked_fill(empty, 0.0), data)
        return [
            Finding("empty", slot, empty & (count > 0).unsqueeze(-1), torch.zeros_like(counts)),
            *below,
        ]

    def extra_repr(self) -> str:
        return f"n_components={self.n_components}"


class GaussianMixture(Mixture):
    """A `Mixture` of `Normal`s, with values in scikit-learn's shapes.

    `weights` is `(K,)` and `means` is `(K, D)`. `covariances` is `(K, D, D)` for "full", `(K, D)`
    for "diag" and `(K,)` for "spherical"; the tied forms leave out K. `batch_shape` goes in front.

    >>> gmm = GaussianMixture(3, 2, "diag")
    >>> gmm.covariances.shape, gmm(gmm.sample(5)).shape
    (torch.Size([3, 2]), torch.Size([5]))
    """

    components: Normal

    def __init__(
        self,
        n_components: int | None = None,
        n_features: int | None = None,
        covariance_type: str = "full",
        *,
        weights: Any = None,
        means: Any = None,
        covariances: Any = None,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if means is None and n_features is None:
            raise TypeError("Give n_features, as in GaussianMixture(3, 2), or means that show it.")
        placement = Placement.of(dtype, device, weights, means, covariances)
        weights, means = as_value(weights, "weights"), as_value(means, "means")
        if means is not None and means.ndim < 2:
            if n_features not in (None, 1):
                raise ValueError(
                    f"means must be (n_components, {n_features}), not {tuple(means.shape)}."
                )
            means = means.reshape(-1, 1)
        found = [] if means is None else [means.shape[:-1]]
        found += [] if weights is None else [weights.shape]
        k = resolve_size("n_components", n_components, *(s[-1] for s in found if s), default=None)
        batch = resolve_batch(batch_shape, *(shape[:-1] for shape in found))
        components = Normal(
            n_features=n_features,
            covariance_type=covariance_type,
            mean=means,
            covariance=covariances,
            batch_shape=(*batch, k),
        )
        for slot in components.find():
            slot.place(*placement)
        super().__init__(components, weights=weights)

    @property
    def means(self) -> Tensor:
        return self.components.mean

    @property
    def covariances(self) -> Tensor:
        return self.components.covariance

    def find(self, *paths: str) -> list[Slot]:
        aliases = {"means": "components.mean", "covariances": "components.covariance"}
        return super().find(*(aliases.get(path, path) for path in paths))
