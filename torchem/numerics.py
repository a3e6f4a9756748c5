"""Small tensor functions that stay right at zero, at -inf and off the host."""

import math

import numpy as np
import torch
from torch import Tensor

__all__ = [
    "finite",
    "hides_values",
    "invert_lower",
    "log_product",
    "log_sum_exp",
    "masked_product",
    "may_hold",
    "normalize",
    "standard_normal",
    "weighted_total",
]

# exp is many times slower where it underflows.
_SMALLEST_EXPONENT = -700.0
_MANY_DRAWS = 1 << 14


def _exponentiate(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    peak = scores.detach().amax(-2, keepdim=True)
    shifted = scores - peak.clamp_min(-1e300)
    terms = torch.threshold(shifted.clamp_min(_SMALLEST_EXPONENT).exp(), 1e-300, 0.0)
    # The largest term is 1 unless every score is -inf, where this keeps the gradient at 0.
    return peak, terms, terms.sum(-2, keepdim=True).clamp_min(0.5)


def log_sum_exp(scores: Tensor) -> Tensor:
    """Reduce `(*batch, K, n)` over K. A column of -inf gives -inf and a zero gradient."""
    peak, _, total = _exponentiate(scores.double())
    return (peak + total.log()).squeeze(-2)


def normalize(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`log_sum_exp` and the softmax over K. A column of -inf gives zeros."""
    peak, terms, total = _exponentiate(scores.double())
    return (peak + total.log()).squeeze(-2), terms / total


def log_product(log_bases: Tensor, exponents: Tensor) -> Tensor:
    """`log_bases @ exponents` with 0⁰ = 1, where a plain product would make 0 times -inf NaN."""
    zero = log_bases.isinf()
    if not may_hold(zero):
        return log_bases @ exponents
    vanishes = zero.to(exponents.dtype) @ exponents.detach() > 0
    return (log_bases.masked_fill(zero, 0.0) @ exponents).masked_fill(vanishes, -torch.inf)


def masked_product(logs: Tensor, exponents: Tensor) -> Tensor:
    """`log_product` for each entry."""
    zero = logs.isinf()
    if not may_hold(zero):
        return logs * exponents
    return (logs.masked_fill(zero, 0.0) * exponents).masked_fill(zero & (exponents > 0), -torch.inf)


def weighted_total(values: Tensor, weights: Tensor | None) -> Tensor:
    """Sum over the last axis in float64. A weight of zero cancels an infinite value."""
    if weights is None:
        return values.sum(-1, dtype=torch.float64)
    return (values.where(weights != 0, 0.0) * weights).sum(-1, dtype=torch.float64)


def finite(difference: Tensor) -> Tensor:
    """0 in place of NaN and inf, as from raw values at an edge or a count of zero."""
    return difference.nan_to_num(0.0, 0.0, 0.0)


def invert_lower(lower: Tensor) -> Tensor:
    """The inverse of lower triangular matrices."""
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def hides_values() -> bool:
    """Whether a tracer or a function transform is at work, so that code cannot branch on data."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._C._are_functorch_transforms_active()


def may_hold(condition: Tensor) -> bool:
    """Whether any entry may be true. Off the host, or under a tracer, it assumes so."""
    return hides_values() or not condition.is_cpu or bool(condition.any())


def standard_normal(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator | None,
) -> Tensor:
    """On the host, NumPy draws many float64 values three times faster, from a seed of torch's."""
    if device.type != "cpu" or dtype != torch.float64 or math.prod(shape) < _MANY_DRAWS:
        return torch.empty(shape, dtype=dtype, device=device).normal_(generator=generator)
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    return torch.from_numpy(np.random.Generator(np.random.SFC64(seed)).standard_normal(shape))
