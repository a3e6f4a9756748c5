"""Priors: densities of a parameter's value, with no Jacobian, so all trainers share a mode."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions

from .parameters import Positive, PositiveDefinite, Probability, Simplex, Slot, as_value

__all__ = [
    "Anchor",
    "Conjugate",
    "Density",
    "NormalInverseWishart",
    "Prior",
    "PseudoRows",
    "ScatterAnchor",
    "ScatterPrior",
    "Shrinkage",
    "as_prior",
]


def shared_out(term: Tensor, family: Any) -> Tensor:
    """A term of a tied parameter, divided among the models that share it."""
    return term.expand(family.batch_shape) * (term.numel() / family.batch_shape.numel())


class Prior:
    def log_density(self, family: Any, name: str, spread: Tensor) -> Tensor:
        """For the family's parameter of that name, `(*family.batch_shape, ...)`."""
        raise NotImplementedError

    def on(self, device: torch.device) -> Any:
        """Itself, with its tensors moved once and for all."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                with torch.inference_mode(False):
                    setattr(self, name, value.to(device))
        return self


@dataclass(eq=False)
class Density(Prior):
    """A torch distribution, which broadcasts, or a function of one model's value."""

    density: distributions.Distribution | Callable[[Tensor], Tensor]

    def log_density(self, family: Any, name: str, spread: Tensor) -> Tensor:
        value, batch = family.user_value(name), family.named_slots()[name].batch_shape
        if isinstance(self.density, distributions.Distribution):
            inside = self.density.support.check(value)  # type: ignore[union-attr]
            terms = self.density.log_prob(value).where(inside, -torch.inf)
        else:
            terms = torch.vmap(self.density)(value.reshape(-1, *value.shape[len(batch) :]))
        return shared_out(terms.reshape(*batch, -1).sum(-1).double(), family)


@dataclass(eq=False)
class Conjugate(Prior):
    """Σ counts · log value - rate · value + constant: a Dirichlet, a Beta or a Gamma."""

    counts: Tensor
    rate: Tensor | None
    constant: Tensor

    def pseudo_counts(self, slot: Any) -> Tensor:
        """The counts, apart from those of structural zeros, which stay zero."""
        counts = self.on(slot.raw.device).counts
        if slot.edge is None:
            return counts
        structural = (slot.edge * torch.inf).where(slot.edge.abs() == 2, 0.0)
        if isinstance(slot.constraint, Probability):
            structural = torch.stack([structural, -structural], -1)
        return counts.where(structural > -torch.inf, 0.0)

    def log_density(self, family: Any, name: str, spread: Tensor) -> Tensor:
        slot = family.slots[name]
        counts, logs = self.pseudo_counts(slot), slot.constraint.logs(slot.read())
        terms = logs.where(counts > 0, 0.0) * counts
        terms = terms.sum(-1) if self.rate is None else terms - self.rate * slot()
        return terms + self.constant


@dataclass(eq=False)
class Anchor(Prior):
    """The log-likelihood of rows with the given statistics, for an exponential family."""

    count: Tensor
    totals: Tensor

    def log_density(self, family: Any, name: str, spread: Tensor) -> Tensor:
        return family.log_kernel(self.on(spread.device).count, self.totals)


@dataclass(slots=True)
class PseudoRows:
    """A prior on a mean and a covariance, as the rows that it is worth.

    `mean_count` rows lie at `mean`. `count` more have the scatter `scatter`, which is a matrix
    if `dense` and otherwise a diagonal. `constant` completes their log-likelihood.
    """

    mean: Tensor | None
    mean_count: float
    scatter: Tensor
    dense: bool
    count: float
    constant: Tensor | float


class ScatterPrior(Prior):
    """A prior for `Normal` and `StudentT` that keeps their M-step in closed form."""

    def rows(self, d: int, spread: Tensor) -> PseudoRows:
        raise NotImplementedError

    def log_density(self, family: Any, name: str, spread: Tensor) -> Tensor:
        rows = self.on(spread.device).rows(family.n_features, spread)
        of_scatter, of_mean = family.log_kernel(rows)
        return shared_out(of_scatter + rows.constant, family) + of_mean


class NormalInverseWishart(ScatterPrior):
    """Σ ~ inverse Wishart(scale, df), and if `mean` is given, μ ~ N(mean, Σ / mean_strength).

    `scale` is a number, a diagonal `(D,)` or matrices `(..., D, D)`. `df` defaults to D + 2, at
    which the prior mean of Σ is `scale`. A diagonal or tied covariance takes the same density.
    """

    def __init__(
        self, *, scale: Any, df: float | None = None, mean: Any = None, mean_strength: float = 1.0
    ) -> None:
        scale = as_value(scale, "scale")
        self.scale: Tensor = scale
        self.df, self.mean, self.mean_strength = df, as_value(mean, "mean"), mean_strength
        self.dense = self.scale.ndim > 1
        if self.dense:
            if self.scale.shape[-1] != self.scale.shape[-2] or PositiveDefinite().violation(
                self.scale
            ):
                raise ValueError("scale must be symmetric and positive definite.")
        elif (self.scale <= 0).any():
            raise ValueError("scale must be positive.")
        if not 0 < mean_strength < math.inf:
            raise ValueError(f"mean_strength must be positive, not {mean_strength!r}.")

    def rows(self, d: int, spread: Tensor) -> PseudoRows:
        df = d + 2 if self.df is None else self.df
        if not d - 1 < df < math.inf:
            raise ValueError(f"df must exceed n_features - 1 = {d - 1}, but it is {df}.")
        if self.scale.shape[-1:] not in ((d,), *(() if self.dense else ((), (1,)))):
            raise ValueError(f"scale has shape {tuple(self.scale.shape)}, for {d} feature(s).")
        scale = self.scale if self.dense else self.scale.expand(d)
        log_det = scale.slogdet()[1] if self.dense else scale.log().sum(-1)
        constant = df / 2 * (log_det - d * math.log(2)) - d * (d - 1) / 4 * math.log(math.pi)
        constant = constant - sum(math.lgamma((df - j) / 2) for j in range(d))
        if self.mean is None:
            return PseudoRows(None, 0.0, scale, self.dense, df + d + 1, constant)
        return PseudoRows(self.mean, self.mean_strength, scale, self.dense, df + d + 1, constant)


@dataclass(eq=False)
class Shrinkage(ScatterPrior):
    """Pulls each covariance towards a diagonal in the data's own units, as `strength` rows would.

    The default strength is the number of features, so it matters just where rows are too few.
    """

    strength: float | None = None

    def __post_init__(self) -> None:
        if self.strength is not None and not 0 < self.strength < math.inf:
            raise ValueError(f"strength must be positive, not {self.strength!r}.")

    def rows(self, d: int, spread: Tensor) -> PseudoRows:
        if spread.is_cpu and spread.isnan().any():
            raise ValueError("Shrinkage takes its units from the data: call log_prior(x).")
        count, known = self.strength or d, spread > 0
        variances = spread.square().where(
            known, (spread.square().sum() / known.sum()).nan_to_num(1.0)
        )
        constant = count / 2 * (variances.log().sum() + d)  # so that the peak is 0
        return PseudoRows(None, 0.0, count * variances, False, count, constant)


@dataclass(eq=False)
class ScatterAnchor(ScatterPrior):
    """The log-likelihood of `count` rows of a given mean and scatter, up to a constant."""

    mean: Tensor
    scatter: Tensor
    dense: bool
    count: float
    # The rows of the mean count towards each covariance that they bear on, less one.
    extra: float

    def rows(self, d: int, spread: Tensor) -> PseudoRows:
        return PseudoRows(self.mean, self.count, self.scatter, self.dense, self.extra, 0.0)


def _conjugate(prior: Any, slot: Slot, name: str) -> Conjugate | None:
    kind, rate = slot.constraint, None
    if type(prior) is distributions.Dirichlet and isinstance(kind, Simplex):
        shape = prior.concentration.double()
    elif type(prior) is distributions.Beta and isinstance(kind, Probability):
        shape = torch.stack([prior.concentration1, prior.concentration0], -1).double()
    elif type(prior) is distributions.Gamma and isinstance(kind, Positive):
        shape, rate = prior.concentration.double(), prior.rate.detach().double()
    else:
        return None
    if (shape := shape.detach()).min() < 1:
        if not kind.has_edges:
            return None
        raise ValueError(
            f"A prior with a concentration below 1 is infinite where {name} is 0, so the "
            "posterior has no mode. Use 1 + the pseudo-count that you mean."
        )
    if rate is None:
        return Conjugate(shape - 1, None, shape.sum(-1).lgamma() - shape.lgamma().sum(-1))
    return Conjugate(shape - 1, rate, shape * rate.log() - shape.lgamma())


def as_prior(prior: Any, slot: Slot, name: str) -> Prior:
    """A user's distribution or function, as a prior on one slot."""
    if isinstance(prior, distributions.Distribution):
        unchecked = copy.copy(prior)
        unchecked._validate_args = False  # a trial step may leave its support
        return _conjugate(prior, slot, name) or Density(unchecked)
    if isinstance(prior, ScatterPrior):
        raise TypeError(f"{type(prior).__name__} is a prior for a covariance, not for {name}.")
    if not callable(prior):
        raise TypeError(
            f"A prior is a torch distribution or a function of the value, not {prior!r}."
        )
    return Density(prior)
