"""The Gaussian mixture, with scikit-learn's names."""

from typing import Any

import torch
from torch import Tensor

from ..families import Normal
from ..families.arguments import Shape, resolve_batch, resolve_size
from ..parameters import Device, Placement, Slot, as_value
from .mixture import Mixture

__all__ = ["GaussianMixture"]


class GaussianMixture(Mixture):
    """A `Mixture` of `Normal`s, with values in scikit-learn's shapes.

    `weights` is `(K,)` and `means` is `(K, D)`. `covariances` is `(K, D, D)` for "full", `(K, D)`
    for "diag" and `(K,)` for "spherical"; the tied forms leave out K. `batch_shape` goes in front.
    "low_rank" takes `rank`, and `missing` integrates NaN out.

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
        rank: int | None = None,
        missing: bool = False,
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
            rank=rank,
            missing=missing,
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
