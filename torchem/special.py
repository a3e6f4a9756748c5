"""Special functions in float64 that stay accurate, and differentiable, at extreme arguments."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .kernels import digamma, log_gamma
from .numerics import holds_at_ends, may_hold

__all__ = [
    "beta_tails",
    "digamma_gap",
    "gamma_tails",
    "inverse_digamma",
    "inverse_digamma_gap",
    "log1m_exp",
    "log_factorial",
    "log_rising_ratio",
    "sphere_integrals",
]

# From here, asymptotic series are exact to rounding and differences of lgamma are not.
_LARGE = 200.0


def log1m_exp(x: Tensor) -> Tensor:
    """log(1 - exp(x)) for x ≤ 0."""
    near = x > -0.7
    close = (-x.where(near, -1.0).clamp_max(-1e-300).expm1()).log()
    return close.where(near, (-x.where(~near, -1.0).exp()).log1p())


def log_factorial(counts: Tensor) -> Tensor:
    """Many small counts are looked up, since log Γ takes several times as long."""
    n = counts.numel()
    if counts.requires_grad or not holds_at_ends(lambda ends: ends < n // 4, counts):
        return log_gamma(counts.double() + 1)
    table = torch.arange(1, int(counts.max()) + 2, dtype=torch.float64, device="cpu").lgamma_()
    return table.index_select(0, counts.int().flatten()).view(counts.shape)


def log_rising_ratio(a: Tensor, b: Tensor) -> Tensor:
    """log Γ(a + b) - log Γ(a) - b log a, which vanishes as a grows."""
    direct = log_gamma(a + b) - log_gamma(a) - b * a.log()
    if not may_hold(a > _LARGE):
        return direct

    def stirling(z: Tensor) -> Tensor:
        return (1 / 12 - 1 / (360 * z * z)) / z

    big = a.clamp_min(_LARGE)
    series = (big + b - 0.5) * (b / big).log1p() - b + stirling(big + b) - stirling(big)
    return series.where(a > _LARGE, direct)


def digamma_gap(a: Tensor) -> Tensor:
    """log a - ψ(a), which is about 1 / 2a."""
    inverse = 1 / a
    series = inverse * (0.5 + inverse * (1 / 12 - inverse * inverse / 120))
    return series.where(a > _LARGE, a.log() - digamma(a))


def inverse_digamma_gap(gap: Tensor) -> Tensor:
    """The a with log a - ψ(a) = gap: a gamma's maximum-likelihood shape. Newton's method in 1/a."""
    inverse = 12 * gap / (3 - gap + ((gap - 3) ** 2 + 24 * gap).sqrt())
    inverse = inverse.where(gap < 1e3, gap)
    for _ in range(3):
        a = 1 / inverse
        slope = (a * (a * a.polygamma(1) - 1)).where(a < _LARGE, 0.5 + inverse / 6)
        inverse = inverse - (digamma_gap(a) - gap) / slope
    return 1 / inverse


def inverse_digamma(y: Tensor) -> Tensor:
    x = torch.where(y >= -2.22, y.exp() + 0.5, -1 / (y + np.euler_gamma))
    for _ in range(5):
        x = x - (x.digamma() - y) / x.polygamma(1)
    return x


@functools.cache
def _legendre() -> list[list[float]]:
    nodes, weights = np.polynomial.legendre.leggauss(80)
    return [((nodes + 1) / 2).tolist(), np.log(weights / 2).tolist()]


def sphere_integrals(concentration: Tensor, d: int) -> tuple[Tensor, Tensor, Tensor]:
    """log ∫ exp(κ (cos θ - 1)) over the unit sphere in d dimensions, then the mean and the
    variance of 1 - cos θ under it.

    Quadrature around the mode serves every κ and d, where Bessel functions overflow.
    """
    nodes, log_weights = concentration.new_tensor(_legendre())
    kappa, m = concentration.unsqueeze(-1), d - 2
    curvature = (m * m + 4 * kappa.detach() ** 2).sqrt().clamp_min(1e-300)
    mode = (2 * kappa.detach() / (m + curvature)).clamp_max(1.0).acos()
    reach = 15 * curvature.rsqrt()
    low, high = (mode - reach).clamp_min(0), (mode + reach).clamp_max(math.pi)
    angle = low + (high - low) * nodes
    versine = 2 * (angle / 2).sin() ** 2
    logs = log_weights + (high - low).log() + m * angle.sin().log() - kappa * versine
    log_equator = math.log(2) + (d - 1) / 2 * math.log(math.pi) - math.lgamma((d - 1) / 2)
    shares = logs.softmax(-1)
    mean = (shares * versine).sum(-1)
    variance = (shares * (versine - mean.unsqueeze(-1)) ** 2).sum(-1)
    return logs.logsumexp(-1) + log_equator, mean, variance


def _tails(
    log_density: Tensor, fall: Callable[[Tensor], Tensor], slope: Tensor, curvature: Tensor
) -> tuple[Tensor, Tensor]:
    """Both tails of a log-concave density, by double-exponential quadrature of the smaller.

    `fall(step)` is the change in the log-density; steps lie on a new last axis. torch's own
    incomplete gamma has no gradient by its shape, and underflows.
    """
    slope, spacing = slope.detach(), 1 / 10
    t = torch.arange(-34, 62, dtype=slope.dtype, device=slope.device) * spacing
    log_nodes, stretch = t - (-t).exp(), 1 + (-t).exp()
    scale, lower = 1 / (slope.abs() + curvature.detach().sqrt()), slope > 0
    steps = scale.where(~lower, -scale).unsqueeze(-1) * log_nodes.exp()
    logs = fall(steps) + log_nodes + (stretch * spacing).log()
    near = (log_density + scale.log() + logs.logsumexp(-1)).clamp_max(0)
    far = log1m_exp(near)
    return near.where(lower, far), far.where(lower, near)


def gamma_tails(a: Tensor, log_x: Tensor) -> tuple[Tensor, Tensor]:
    """The logs of the regularised incomplete gamma functions P(a, x) and Q(a, x)."""
    a, log_x = torch.broadcast_tensors(a, log_x)
    x = log_x.exp()

    def fall(step: Tensor) -> Tensor:
        return a[..., None] * step - x[..., None] * step.clamp_max(100).expm1()

    return _tails(a * log_x - x - a.lgamma(), fall, a - x, x)


def beta_tails(a: Tensor, b: Tensor, logit: Tensor) -> tuple[Tensor, Tensor]:
    """The logs of the regularised incomplete beta function and of its complement."""
    a, b, logit = torch.broadcast_tensors(a, b, logit)

    def kernel(z: Tensor) -> Tensor:
        return a[..., None] * logsigmoid(z) + b[..., None] * logsigmoid(-z)

    here, p, q = kernel(logit[..., None]), logit.sigmoid(), (-logit).sigmoid()
    large, small = torch.maximum(a, b), torch.minimum(a, b)
    constant = log_rising_ratio(large, small) + small * large.log() - small.lgamma()
    return _tails(
        here[..., 0] + constant,
        lambda step: kernel(logit[..., None] + step) - here,
        a * q - b * p,
        (a + b) * p * q,
    )
