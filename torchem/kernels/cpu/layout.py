"""Rows and a scorer as the flat arrays that the passes take."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...derived import derived
from ...numerics import dense
from ..scorers import Gaussians, Gumbels, Laplaces, Linear, Scorer, Students, Table
from ..terms import OfAngles, OfFractions, OfLogs, OfLogSquares, OfMonomials, OfShares
from .columns import GUMBEL, LAPLACE, LINEAR, TABLE
from .simd import REGISTER_BYTES, WIDE_BYTES
from .terms import ANGLES, AS_THEY_ARE, FRACTIONS, LOG_SQUARES, LOGS, MONOMIALS, SHARES

__all__ = ["Layout", "buffer", "flat"]

_CACHE_LINE = 64
# For one whitener of all components: the deviations that it must spare whitening, and the standard
# deviations that a mean may lie from their centre.
_FEWEST_SPARED, _FARTHEST_WHITENED = 128, 64.0
_FORMS = {Laplaces: LAPLACE, Gumbels: GUMBEL, Table: TABLE}
_TERMS: dict[type, int] = {
    OfLogs: LOGS,
    OfLogSquares: LOG_SQUARES,
    OfFractions: FRACTIONS,
    OfShares: SHARES,
    OfAngles: ANGLES,
    OfMonomials: MONOMIALS,
}
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


def flat(tensor: Tensor | None, dtype: torch.dtype) -> np.ndarray:
    if tensor is None:
        return np.empty(0, _NUMPY[dtype])
    return dense(tensor, dtype).numpy(force=True).ravel()


def buffer(size: int, dtype: torch.dtype) -> np.ndarray:
    """It starts a cache line. By NumPy, since threads queue for the GIL after a call to torch."""
    whole = np.empty(size + _CACHE_LINE // dtype.itemsize, _NUMPY[dtype])
    return whole[-whole.ctypes.data % _CACHE_LINE // dtype.itemsize :][:size]


def _split(offset: Tensor, dtype: torch.dtype) -> np.ndarray:
    """`(M, 2, K)`: the offsets, and what rounding takes from them.

    That would shift all rows alike and blur small gains, so each score starts from it.
    """
    exact = offset.detach().numpy().reshape(-1, offset.shape[-1])
    parts = np.zeros((len(exact), 2, exact.shape[1]), _NUMPY[dtype])
    parts[:, 0] = exact
    np.subtract(exact, parts[:, 0], out=parts[:, 1], where=np.isfinite(parts[:, 0]))
    return parts


def _with_whitened(mean: Tensor, whitener: Tensor, dtype: torch.dtype) -> Tensor:
    """The means, a centre, ones, and the means whitened about it, so that rows are whitened once.

    Only the means, where they lie so far apart that the difference would lose digits.
    """
    centre = mean.mean(-2, keepdim=True).type(dtype).double()
    shifts, precisions = mean - centre, whitener.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)
    if not (shifts * precisions).abs_().max() < _FARTHEST_WHITENED:
        return mean
    whitened = shifts @ whitener.type(dtype).double().mT
    return torch.cat([mean, centre, torch.ones_like(centre), whitened], -2)


def _lines(cells: Tensor, dtype: torch.dtype) -> Tensor:
    """A table with each cell's K scores on a line, and room for a vector to overrun the last."""
    k, lanes = cells.shape[-2], REGISTER_BYTES // dtype.itemsize
    length = k if k < lanes else -(-k // lanes) * lanes
    spare = -(-WIDE_BYTES // dtype.itemsize // length)
    return torch.constant_pad_nd(cells.detach().mT.type(dtype), (0, length - k, 0, spare))


@derived
def _laid_out(scorer: Scorer, dtype: torch.dtype, scores: bool) -> tuple[Any, ...]:
    """The fields of `Layout` from `terms` on."""
    offset = _split(scorer.offset, dtype)
    (models, _, k), tails = offset.shape, flat(None, dtype)
    if isinstance(scorer, Linear):
        mean, whitener, strides = scorer.coefficients, None, (0, 0)
    elif isinstance(scorer, Table):
        mean, whitener = _lines(scorer.cells, dtype), None
        strides = mean.shape[-1], 0
    else:
        mean, whitener = scorer.mean, scorer.whitener
        size, shared = whitener.numel() // models, whitener.shape[mean.ndim - 2] < k
        strides = 0 if shared else size // k, size
        spared = (k - 1) * mean.shape[-1] * (shared and whitener.ndim > mean.ndim)
        if scores and spared >= _FEWEST_SPARED:
            mean = _with_whitened(mean.detach(), whitener.detach().squeeze(-3), dtype)
    if isinstance(scorer, Students):
        tails = np.concatenate([offset, flat(scorer.df, dtype).reshape(models, 1, k)], 1).ravel()
        offset.fill(0)
    elif isinstance(scorer, Gaussians):
        offset[:, 1] *= -2
    full = scorer.full if isinstance(scorer, Gaussians | Students) else None
    form = LINEAR if isinstance(scorer, Linear) else _FORMS.get(type(scorer))
    return (
        _TERMS.get(type(scorer), AS_THEY_ARE), models, k, flat(mean, dtype), mean.numel() // models,
        flat(whitener, dtype), *strides, offset.ravel(), tails, full, form,
    )  # fmt: skip


class Layout(NamedTuple):
    """The arguments that both passes start with.

    `terms` turns the `columns` of x into the d that are scored.
    `mean` may hold linear coefficients, the lines of a table, or `_with_whitened`.
    `mean_stride` and `model_stride` lead to the next model's mean and whitener. `whitener_stride`
    leads to the next component's, or to a table's next line.
    """

    x: np.ndarray
    n: int
    columns: int
    d: int
    terms: int
    models: int
    k: int
    mean: np.ndarray
    mean_stride: int
    whitener: np.ndarray
    whitener_stride: int
    model_stride: int
    offset: np.ndarray
    tails: np.ndarray
    full: bool | None
    form: int | None

    @staticmethod
    def of(x: Tensor, scorer: Scorer, scores: bool = True) -> "Layout":
        d = (scorer.coefficients if isinstance(scorer, Linear) else x).shape[-1]
        return Layout._make((flat(x, x.dtype), *x.shape, d, *_laid_out(scorer, x.dtype, scores)))

    @property
    def width(self) -> int:
        """The rows in a tile."""
        return WIDE_BYTES // self.x.itemsize

    @property
    def work(self) -> int:
        """About the multiply-adds that take as long as a pass."""
        each = self.d // 2 + 2 if self.full else 12 if self.form == GUMBEL else 2
        reading = 6 * self.d + 40 * self.columns * bool(self.terms)
        return self.n * (32 + reading + self.models * self.k * (16 + self.d * each))
