"""Maps between a parameter's natural value and unconstrained raw numbers, both ways."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..numerics import invert_lower

__all__ = [
    "LONGEST_LOG_STEP",
    "Angle",
    "Constraint",
    "Direction",
    "Factors",
    "Positive",
    "PositiveDefinite",
    "Probability",
    "Rate",
    "Simplex",
    "Variances",
]

# For a parameter on a log scale.
LONGEST_LOG_STEP = 2.0


class Constraint:
    """Any real value. Subclasses narrow it.

    Attributes:
        has_edges: whether a raw value may be infinite, as for a probability of exactly 0.
        longest_step: how far a raw value may move before its linear approximation fails.
    """

    has_edges = False
    longest_step = math.inf

    def to_value(self, raw: Tensor) -> Tensor:
        return raw

    def to_raw(self, value: Tensor) -> Tensor:
        return value

    def violation(self, value: Tensor) -> str | None:
        """The requirement that a finite value fails, if any."""
        return None

    def n_free(self, raw: Tensor, fixed: Tensor) -> int:
        """The degrees of freedom, where `fixed` marks structural edges."""
        return int((~fixed).sum())

    def free(self, raw: Tensor) -> Tensor:
        """Entries that fix the value nearby, with none to spare, while the others are held."""
        return raw.isfinite()

    def logarithmic(self, raw: Tensor) -> Tensor:
        """Which entries are logarithms or logits."""
        return torch.full_like(raw, self.longest_step == LONGEST_LOG_STEP, dtype=torch.bool)

    def softened(self, raw: Tensor, least: float) -> Tensor:
        """With no probability or rate below `least`."""
        return raw


class Probability(Constraint):
    """From 0 to 1, stored as a logit."""

    has_edges = True
    longest_step = LONGEST_LOG_STEP

    def logs(self, raw: Tensor) -> Tensor:
        """log p and log(1 - p), on a new last axis."""
        return logsigmoid(torch.stack([raw, -raw], -1))

    def to_value(self, raw: Tensor) -> Tensor:
        return raw.sigmoid()

    def to_raw(self, value: Tensor) -> Tensor:
        return value.logit()

    def violation(self, value: Tensor) -> str | None:
        return "lie between 0 and 1" if ((value < 0) | (value > 1)).any() else None

    def softened(self, raw: Tensor, least: float) -> Tensor:
        return raw.clamp(math.log(least), -math.log(least))


class Positive(Constraint):
    """Above 0, stored as a logarithm."""

    longest_step = LONGEST_LOG_STEP

    def logs(self, raw: Tensor) -> Tensor:
        return raw

    def to_value(self, raw: Tensor) -> Tensor:
        return raw.exp()

    def to_raw(self, value: Tensor) -> Tensor:
        return value.log()

    def violation(self, value: Tensor) -> str | None:
        return "be positive" if (value <= 0).any() else None


class Rate(Positive):
    """At least 0."""

    has_edges = True

    def violation(self, value: Tensor) -> str | None:
        return "not be negative" if (value < 0).any() else None

    def softened(self, raw: Tensor, least: float) -> Tensor:
        return raw.clamp_min(math.log(least))


class Angle(Constraint):
    """Radians, which read back between -π and π."""

    longest_step = 1.0

    def to_value(self, raw: Tensor) -> Tensor:
        return (raw + math.pi).remainder(2 * math.pi) - math.pi


class Direction(Constraint):
    """A unit vector on the last axis, stored at any length."""

    longest_step = 1.0

    def to_value(self, raw: Tensor) -> Tensor:
        return torch.nn.functional.normalize(raw, dim=-1, eps=1e-300)

    def to_raw(self, value: Tensor) -> Tensor:
        return self.to_value(value)

    def violation(self, value: Tensor) -> str | None:
        return None if value.any(-1).all() else "not be the zero vector"

    def n_free(self, raw: Tensor, fixed: Tensor) -> int:
        return raw.numel() - raw.shape[:-1].numel()

    def free(self, raw: Tensor) -> Tensor:
        return raw.isfinite().scatter(-1, raw.abs().argmax(-1, True), False)


class Simplex(Constraint):
    """Sums to one on the last axis, stored as logits."""

    has_edges = True
    longest_step = LONGEST_LOG_STEP

    def logs(self, raw: Tensor) -> Tensor:
        return raw.log_softmax(-1)

    def to_value(self, raw: Tensor) -> Tensor:
        return raw.softmax(-1)

    def to_raw(self, value: Tensor) -> Tensor:
        return (value / value.sum(-1, keepdim=True)).log()

    def violation(self, value: Tensor) -> str | None:
        if (value < 0).any() or ((value.sum(-1) - 1).abs() > 0.011).any():
            return "be non-negative and sum to 1 on the last axis"
        return None

    def n_free(self, raw: Tensor, fixed: Tensor) -> int:
        return super().n_free(raw, fixed) - raw.shape[:-1].numel()

    def softened(self, raw: Tensor, least: float) -> Tensor:
        return self.logs(raw).clamp_min(math.log(least))

    def free(self, raw: Tensor) -> Tensor:
        return raw.isfinite().scatter(-1, raw.argmax(-1, True), False)


class Variances(Constraint):
    """Positive, stored as log standard deviations."""

    longest_step = LONGEST_LOG_STEP

    def to_value(self, raw: Tensor) -> Tensor:
        return (2 * raw).exp()

    def to_raw(self, value: Tensor) -> Tensor:
        return 0.5 * value.log()

    def violation(self, value: Tensor) -> str | None:
        return "be positive" if (value <= 0).any() else None

    def log_scales(self, raw: Tensor) -> Tensor:
        """A view of the log standard deviations."""
        return raw

    def whitener(self, raw: Tensor) -> Tensor:
        return (-raw).exp()

    def from_whitener(self, whitener: Tensor) -> Tensor:
        return -whitener.log()


class PositiveDefinite(Variances):
    """A covariance matrix Σ, stored as its whitener W, where Σ⁻¹ = Wᵀ W.

    W = diag(exp(-s)) A with A unit lower triangular: row j of A takes the residual of column j on
    the columns before it, and s is that residual's log standard deviation. The raw values are s
    on the diagonal and A below it. Scoring needs no solve, and a floor is a lower bound on s.
    """

    def to_value(self, raw: Tensor) -> Tensor:
        factor = invert_lower(self.whitener(raw))
        return factor @ factor.mT

    def to_raw(self, value: Tensor) -> Tensor:
        return self.from_factor(torch.linalg.cholesky_ex(value).L)

    def from_factor(self, factor: Tensor) -> Tensor:
        """The raw form of a lower Cholesky factor."""
        scales = factor.diagonal(dim1=-2, dim2=-1)
        raw = invert_lower(factor).mul_(scales.unsqueeze(-1))
        self.log_scales(raw).copy_(scales.log())
        return raw

    def violation(self, value: Tensor) -> str | None:
        scales = value.diagonal(dim1=-2, dim2=-1).abs().sqrt()
        lopsided = (value - value.mT).abs() > 1e-4 * scales[..., None] * scales[..., None, :]
        if lopsided.any() or torch.linalg.cholesky_ex(value).info.any():
            return "be symmetric and positive definite"
        return None

    def n_free(self, raw: Tensor, fixed: Tensor) -> int:
        d = raw.shape[-1]
        return raw.shape[:-2].numel() * d * (d + 1) // 2

    def free(self, raw: Tensor) -> Tensor:
        return raw.isfinite().tril()

    def logarithmic(self, raw: Tensor) -> Tensor:
        return raw.isfinite().tril().triu()

    def log_scales(self, raw: Tensor) -> Tensor:
        return raw.diagonal(dim1=-2, dim2=-1)

    def whitener(self, raw: Tensor) -> Tensor:
        unit = raw.tril(-1)
        self.log_scales(unit).fill_(1.0)
        return unit * (-self.log_scales(raw)).exp().unsqueeze(-1)

    def from_whitener(self, whitener: Tensor) -> Tensor:
        diagonal = whitener.diagonal(dim1=-2, dim2=-1)
        return (whitener / diagonal.unsqueeze(-1)).tril(-1) - diagonal.log().diag_embed()


class Factors(Variances):
    """A covariance L Lᵀ + diag(exp(2s)), stored as s and then the columns of L: `(D, 1 + rank)`."""

    def to_value(self, raw: Tensor) -> Tensor:
        return raw[..., 1:] @ raw[..., 1:].mT + (2 * raw[..., 0]).exp().diag_embed()

    def violation(self, value: Tensor) -> str | None:
        return "be given to the constructor as loadings= and noise=, since it is of low rank"

    def n_free(self, raw: Tensor, fixed: Tensor) -> int:
        d, rank = raw.shape[-2], raw.shape[-1] - 1
        free = min(d * (rank + 1) - rank * (rank - 1) // 2, d * (d + 1) // 2)
        return raw.shape[:-2].numel() * free

    def free(self, raw: Tensor) -> Tensor:
        return raw.isfinite().tril(1)  # the others would only rotate the factors

    def logarithmic(self, raw: Tensor) -> Tensor:
        return (torch.arange(raw.shape[-1], device=raw.device) == 0).expand(raw.shape)

    def log_scales(self, raw: Tensor) -> Tensor:
        return raw[..., 0]
