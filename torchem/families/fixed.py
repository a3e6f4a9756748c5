"""Components with nothing to fit, for noise and for inflated values."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..draws import draw_like
from ..parameters import Constraint
from .arguments import Argument, Common, Reading
from .columnwise import Columnwise

__all__ = ["PointMass", "Uniform"]


class _Fixed(Columnwise):
    def curvatures(self, **raws: Tensor) -> dict[str, Tensor]:
        return {}

    def _within(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Also where the data or the parameters hold the other's float32 rounding."""
        exact = (x >= low) & (x <= high)
        narrow = x.float()
        rounded = (narrow >= low.float()) & (narrow <= high.float())
        return exact | (rounded & ((narrow == x) | (self.dtype != torch.float64)))


class Uniform(_Fixed):
    """A constant density on a box, which takes a mixture's outliers. No fit moves its sides.

    >>> Uniform(low=0.0, high=4.0)([4.0, 5.0]).exp()
    tensor([0.2500, 0.0000])
    """

    torch_class = torch.distributions.Uniform
    low, high = Reading(), Reading()

    def __init__(self, *, low: Any, high: Any, **common: Unpack[Common]) -> None:
        sides = [
            Argument(Constraint(), {name: side}, fixed=True)
            for name, side in (("low", low), ("high", high))
        ]
        super().__init__(common, *sides)
        if low is None or high is None or not (sides[0].raw < sides[1].raw).all():  # type: ignore[operator]
            raise ValueError("low must be below high in every column.")

    def log_pdf(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return torch.where(self._within(x, low, high), 0 * x - (high - low).log(), -torch.inf)

    def tails(self, x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        lower = ((x - low) / (high - low)).clamp(0, 1)
        return lower.log(), (-lower).log1p()

    def expected(self, low: Tensor, high: Tensor) -> Tensor:
        return (low + high) / 2

    def ends(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return low, high

    def simulate(self, generator: torch.Generator | None, low: Tensor, high: Tensor) -> Tensor:
        return low.lerp(high, draw_like("uniform", low, generator))


class PointMass(_Fixed):
    """All the probability at one fixed value, as in zero inflation.

    Beside a continuous family, a row at that value belongs to the point mass alone.

    >>> PointMass(value=0.0)([0.0, 1.0]).exp()
    tensor([1., 0.])
    """

    discrete = True
    value = Reading()

    def __init__(self, *, value: Any = 0.0, **common: Unpack[Common]) -> None:
        super().__init__(common, Argument(Constraint(), {"value": value}, fixed=True))

    def log_pdf(self, x: Tensor, value: Tensor) -> Tensor:
        return torch.where(self._within(x, value, value), 0 * x, -torch.inf)

    def log_tails(self, rows: Any) -> tuple[Tensor, Tensor]:
        reached = (rows.x >= self.raws()["value"])[..., 0]
        return reached.double().log(), (~reached).double().log()

    def expected(self, value: Tensor) -> Tensor:
        return value

    def simulate(self, generator: torch.Generator | None, value: Tensor) -> Tensor:
        return value
