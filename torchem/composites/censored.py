"""Values that are known only to lie in an interval."""

import torch
from torch import Tensor

from ..data import Rows
from ..families.arguments import Shape
from ..families.imputed import refuse_partial_rows
from ..hooks import Hooks
from ..model import Model
from ..parameters import Device, Slot
from ..special import log1m_exp
from .base import Composite, assemble

__all__ = ["Censored"]

_KINDS = ("right", "left", "interval")


class Censored(Composite):
    """A model of one feature, observed through two columns. It is fitted by gradient.

    For "right" and "left" they are `(value, observed)`: where `observed` is 0, the true value is
    above `value`, or at most `value`. For "interval" they are `(low, high)`, with the true value
    in (low, high]; either may be infinite, and equal ends are an exact value. Draws, and the
    mean that `expectation` gives, are exact values.

    >>> import torchem as te
    >>> Censored(te.Exponential(rate=2.0))([[3.0, 0.0]]).detach()
    tensor([-6.])
    """

    branches = True

    def __init__(
        self,
        base: Model,
        kind: str = "right",
        *,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        (self.base,), batch = assemble([base], batch_shape, dtype, device)
        if kind not in _KINDS:
            raise ValueError(f"kind must be one of {_KINDS}, not {kind!r}.")
        if base.n_features != 1:
            raise ValueError("Censoring takes a model of one feature. Put several in a Product.")
        self.kind = kind
        self._describe(2, batch)

    def named_parts(self) -> dict[str, Model]:
        return {"base": self.base}

    def _interval(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, second = x.split(1, -1)
        if self.kind == "interval":
            return first, second
        if self.kind == "right":
            return first, first.where(second != 0, torch.inf)
        return first.where(second != 0, -torch.inf), first

    def own_x(self, index: int, x: Tensor) -> Tensor:
        """A value in or at the interval, for the start and the floors."""
        low, high = self._interval(x)
        value = low.lerp(high, 0.5).where(
            low.isfinite() & high.isfinite(), low.where(low.isfinite(), high)
        )
        value = value.ceil() if self.discrete else value
        return value.masked_fill(value.isinf(), torch.nan)

    def view(self, index: int, rows: Rows) -> Rows:
        def compute() -> Rows:
            value = self.own_x(0, rows.x)
            return rows.but(
                x=value.where(value == value, value.nanmedian() if len(value) else value)
            )

        return rows.remember((self.token, index), compute)

    def _log_mass(self, rows: Rows) -> Tensor:
        low, high = self._interval(rows.x)
        if self.kind != "interval":
            return self.base.log_tails(rows.but(x=rows.x[:, :1]))[self.kind == "right"]
        (below, above), (up_to, beyond) = (
            self.base.log_tails(rows.but(x=end)) for end in (low, high)
        )
        # The difference of the two smaller tails.
        large, small = up_to.where(below < beyond, above), below.where(below < beyond, beyond)
        possible = large > small
        ratio = small.where(possible, -1.0) - large.where(possible, 0.0)
        return (large + log1m_exp(ratio.clamp_min(-800))).where(possible, -torch.inf)

    def log_density(self, rows: Rows) -> Tensor:
        def divide() -> tuple[Tensor, Rows, Rows, Tensor]:
            low, high = self._interval(rows.x)
            exact = (low == high)[:, 0] | rows.x.isnan().any(-1)
            order = exact.byte().argsort(stable=True)
            censored, known = (
                rows[part] for part in order.split([int((~exact).sum()), int(exact.sum())])
            )
            value = known.x[:, :1] + 0 * known.x[:, 1:]
            verdict = torch.where(self._malformed(rows.x).any(-1), -torch.inf, 0.0)
            return order.argsort(), censored, known.but(x=value), verdict

        places, censored, known, verdict = rows.remember((self.token, "divided"), divide)
        parts = [self._log_mass(censored)] if len(censored) else []
        parts += [self.base.log_density(known)] if len(known) or not parts else []
        return torch.cat([part.double() for part in parts], -1)[..., places] + verdict

    def width(self, rows: Rows) -> float:
        return super().width(rows) + 8 * self.batch_shape.numel() * self.n_latent

    def closed_form_slots(self) -> list[Slot]:
        return []

    examine, statistics, bound = Hooks.examine, Hooks.statistics, Hooks.bound
    expected_statistics, maximize = Hooks.expected_statistics, Hooks.maximize

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        """Draws are observed exactly."""
        return self._observed(self.base.generate(index, generator, given))

    def _observed(self, value: Tensor) -> Tensor:
        return torch.cat([value, value if self.kind == "interval" else torch.ones_like(value)], -1)

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        """The base's mean, as an exact value."""
        if self.kind == "interval":
            refuse_partial_rows("Censored", rows)
        return self._observed(self.base.fill(rows.but(x=rows.x[:, :1]), shares, axes))

    def _malformed(self, x: Tensor) -> Tensor:
        first, second = x.unbind(-1)
        if self.kind == "interval":
            bad = (second < first) | ((first == second) & first.isinf())
        else:
            bad = (second != 0) & (second != 1) & (second == second)
        return torch.stack([torch.zeros_like(bad), bad], -1)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        x = x.double()
        if (bad := self._malformed(x)).any():
            interval = self.kind == "interval"
            return (
                bad,
                "Each high must be at least its low."
                if interval
                else "The second column is 1 for an observed value and 0 for a censored one.",
            )
        low, high = self._interval(x)
        found = self.base.unsupported(low.where(low == high, torch.nan))
        return found and (torch.cat([found[0], bad[:, :1]], 1), found[1])

    def tolerates(self, x: Tensor) -> Tensor:
        absent = self.base.tolerates(x[:, :1])
        return absent | (x.isinf() & (self.kind == "interval"))

    def extra_repr(self) -> str:
        return f"kind={self.kind!r}"
