"""A model as a `torch.distributions.Distribution`, where torch has no class of its own for it."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

__all__ = ["Exported"]


class Exported(Distribution):
    """Values broadcast against the batch, as everywhere in torch."""

    support = constraints.real_vector

    def __init__(self, model: Any, given: Tensor | None) -> None:
        self.model, self.given = model, given
        batch = model.batch_shape if given is None else given.shape[:1] + model.batch_shape
        super().__init__(batch, torch.Size([model.n_features]), validate_args=False)

    def __repr__(self) -> str:
        return f"Exported({self.model!r})"

    @property
    def mean(self) -> Tensor:
        return self.model.expectation(self.given)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.model.sample(tuple(sample_shape), given=self.given)

    def log_prob(self, value: Tensor) -> Tensor:
        rows, given = torch.broadcast_shapes(value.shape[:-1], self.batch_shape), self.given
        own = self.model.batch_shape
        if given is not None:
            given = given.view(len(given), *(1,) * len(own), *given.shape[1:])
            given = given.expand(*rows, *self.given.shape[1:])  # type: ignore[union-attr]
        scores = self.model(value.expand(*rows, -1), given=given)
        index = torch.arange(own.numel(), device=scores.device).view(own).expand(rows)
        return scores.reshape(*rows, -1).gather(-1, index[..., None])[..., 0]
