"""Codes of fixed scale, so that an encoder gains nothing by shrinking them."""

import torch
from torch import Tensor, nn

__all__ = ["Whitening"]

# Added to the correlation matrix.
_RIDGE = 1e-6


class Whitening(nn.Module):
    """Batch normalisation that also removes correlations, and has no parameters.

    Gradients pass through the batch's own moments. In `eval()` mode, or for a batch with under
    twice as many rows as columns, it uses running ones.
    """

    mean: Tensor
    covariance: Tensor
    count: Tensor

    def __init__(self, n_features: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("mean", torch.zeros(n_features, dtype=torch.float64))
        self.register_buffer("covariance", torch.eye(n_features, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    @torch.no_grad()
    def _track(self, mean: Tensor, covariance: Tensor, n: int) -> None:
        sound = covariance.isfinite().all()
        rate = (n / (self.count + n)).clamp_min(self.momentum) * sound
        shift = (mean - self.mean).where(sound, 0.0)
        merged = covariance.where(sound, 0.0) + (1 - rate) * shift.outer(shift)
        self.covariance.lerp_(merged.to(self.covariance), rate)
        self.mean.add_(rate * shift)
        self.count.add_(n * sound)

    def forward(self, codes: Tensor, real: Tensor | None = None) -> Tensor:
        """`real` marks the rows that are not padding."""
        d = len(self.mean)
        if codes.shape[-1] != d:
            raise ValueError(
                f"The encoder gives {codes.shape[-1]} features, but the model has {d}."
            )
        rows = (codes if real is None else codes[real]).reshape(-1, d).double()
        if self.training:
            mean, covariance = rows.mean(0), rows.T.cov(correction=0).view(d, d)
            self._track(mean, covariance, len(rows))
        if not self.training or len(rows) < 2 * d:
            mean, covariance = (
                t.to(torch.float64, copy=True) for t in (self.mean, self.covariance)
            )
        units = covariance.diagonal().clamp_min(1e-60).rsqrt()
        correlation = covariance * units.outer(units) + _RIDGE * torch.eye(d, device=codes.device)
        factor = torch.linalg.cholesky_ex(correlation, upper=True).L
        centred = (codes.double() - mean).reshape(-1, d) * units
        white = torch.linalg.solve_triangular(factor, centred, upper=True, left=False)
        return white.view(codes.shape).to(torch.promote_types(codes.dtype, torch.float32))
