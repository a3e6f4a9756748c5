"""The Laplace distribution."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..data import Rows
from ..derived import derived
from ..draws import draw_like
from ..hooks import Request, Share, Start
from ..kernels import Fused, Laplaces
from ..parameters import Constraint, Positive
from ..special import log1m_exp
from ..statistics import Moments
from .arguments import Argument, Common, Reading
from .columnwise import Columnwise
from .exponential import units

__all__ = ["Laplace"]


class Laplace(Columnwise):
    """Independent values with p(x) = exp(-|x - loc| / scale) / (2 scale).

    `loc` is a weighted median, which no sums determine, so it is fitted by gradient.

    >>> Laplace(loc=0.0, scale=0.5)(0.0).exp().detach()
    tensor(1.)
    """

    closed_form, torch_class = ("scale",), torch.distributions.Laplace
    smooth = False
    sharpness: ClassVar = {"scale": -1.0}
    loc, scale, log_scale = Reading(), Reading(), Reading("scale")

    def __init__(
        self, *, loc: Any = None, scale: Any = None, log_scale: Any = None, **common: Unpack[Common]
    ) -> None:
        forms = {"scale": scale, "log_scale": log_scale}
        super().__init__(
            common, Argument(Constraint(), {"loc": loc}, noise=1.0), Argument(Positive(), forms)
        )

    def log_pdf(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return torch.addcmul(-scale - math.log(2), (x - loc).abs(), -(-scale).exp())

    def tails(self, x: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        z = (x - loc) * (-scale).exp()
        near = z.where(z < 0, -z) - math.log(2)
        far = log1m_exp(near)
        return near.where(z < 0, far), far.where(z < 0, near)

    def expected(self, loc: Tensor, scale: Tensor) -> Tensor:
        return loc

    def curvatures(self, loc: Tensor, scale: Tensor) -> dict[str, Tensor]:
        return {"loc": (-2 * scale).exp(), "scale": torch.ones_like(scale)}

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        return {"scale": (units(spread) + math.log(1e-4), 700.0)}

    backend = Columnwise.gapless_backend

    @derived
    def _laplaces(self, log_weights: Tensor) -> Laplaces:
        loc, scale = self.constants().values()
        return Laplaces(loc, (-scale).exp(), log_weights - (scale + math.log(2)).sum(-1))

    def bind(self, backend: Any, rows: Rows, log_weights: Tensor) -> Fused:
        x, _, verdict = rows.remember((self.token, "inside"), lambda: self.screen(rows.x, False))
        laplaces = self._laplaces(log_weights)

        def sums(slopes: Moments) -> Any:
            count = slopes.count.unsqueeze(-1).expand_as(laplaces.mean)
            return count, -slopes.second / laplaces.whitener

        return Fused(backend, x, laplaces, verdict, sums)

    def plain_statistics(self, rows: Rows, shares: Tensor) -> Any:
        return self.column_sums(rows, shares, (self.screened(rows).x - self.raws()["loc"]).abs())

    def expected_statistics(self, count: Tensor) -> Any:
        if self.has_modules:
            return ()
        count = count.unsqueeze(-1).expand(*count.shape, self.n_features)
        return count, count * self.slots["scale"]()

    def maximize(self, sums: Any, request: Request) -> None:
        if sums:
            self.update(request, sums[0], scale=(sums[1] / sums[0]).log())

    def guess(self, start: Start, share: Share) -> None:
        count, mean, _ = self.sample_moments(start, share(start.sample))
        self.update(start.request, count, loc=mean)
        self.maximize(self.gather(start, share, start.data), start.request)

    def for_draws(self, loc: Tensor, scale: Tensor) -> dict[str, Tensor]:
        return {"loc": loc, "width": scale.exp()}

    def simulate(self, generator: torch.Generator | None, loc: Tensor, width: Tensor) -> Tensor:
        signed = draw_like("uniform", loc, generator).mul_(2).sub_(1)
        waits = signed.abs().clamp_min_(torch.finfo(loc.dtype).tiny).log_().copysign_(signed)
        return torch.addcmul(loc, width, waits)
