"""Linear scores of functions of the rows, which the host's kernels work out a tile at a time."""

from torch import Tensor

from .scorers import Linear

__all__ = ["OfAngles", "OfFractions", "OfLogSquares", "OfLogs", "OfMonomials", "OfShares"]

# The kernels' logarithm takes only normal numbers.
_LEAST, _MOST = 1e-37, 1e37


class OfLogs(Linear):
    domain = _LEAST, _MOST

    @staticmethod
    def terms(x: Tensor) -> list[Tensor]:
        return [x.log(), x]


class OfLogSquares(Linear):
    domain = _LEAST, _MOST

    @staticmethod
    def terms(x: Tensor) -> list[Tensor]:
        return [logs := x.log(), logs * logs]


class OfFractions(Linear):
    domain = _LEAST, 1.0

    @staticmethod
    def terms(x: Tensor) -> list[Tensor]:
        return [x.log(), (-x).log1p()]


class OfShares(Linear):
    domain = _LEAST, 2.0

    @staticmethod
    def terms(x: Tensor) -> list[Tensor]:
        return [(x / x.sum(-1, True)).log_()]  # rounded proportions are put back on the simplex


class OfAngles(Linear):
    domain = -1e4, 1e4

    @staticmethod
    def terms(x: Tensor) -> list[Tensor]:
        return [x.cos(), x.sin()]


class OfMonomials(Linear):
    """x and x², which are 0 in a gap, and the gaps. Of an infinite x only the square counts."""

    @staticmethod
    def terms(x: Tensor) -> list[Tensor]:
        seen = x.masked_fill(gaps := x.isnan(), 0.0)
        return [seen.where(seen.abs() < 1e154, 0.0), seen * seen, gaps.type(x.dtype)]
