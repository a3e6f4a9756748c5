"""A model of a function of the data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.distributions import AffineTransform, ComposeTransform, ExpTransform, Transform
from typing_extensions import Unpack

from ..data import Rows
from ..families import Normal, monomials
from ..families.arguments import Common, Reading, Shape
from ..families.base import average
from ..families.covariance import Scatter
from ..families.elliptical import Elliptical
from ..families.imputed import refuse_partial_rows, refuse_undefined
from ..kernels import Fused, select_host
from ..model import Model
from ..numerics import all_finite, all_hold, holds_at_ends, weighted_total
from ..parameters import Device, Positive, Slot
from .base import Composite, assemble
from .means import Chain, chain_of, mean_of, nonlinear_mean

__all__ = ["LogNormal", "Transformed"]

# A value that every transform of torch's takes.
_SAFE = 0.5


class Transformed(Composite):
    """x = transform(y), where y follows `base`. The scores include the Jacobian.

    `transform` is an invertible `torch.distributions.Transform`, or a list to apply in order. It
    is not fitted.

    `expectation` and `impute` give the mean of x. It is exact for an affine map and for the
    exponential of a normal. Otherwise it is integrated, to about 8 digits, or to about 4 for a
    transform that mixes columns, which needs normal components. It is infinite if one tail
    diverges, and an error if both do.

    >>> import torchem as te
    >>> shifted = Transformed(te.Exponential(rate=1.0), distributions.AffineTransform(5.0, 2.0))
    >>> shifted([5.0, 4.0]).exp().detach()
    tensor([0.5000, 0.0000])
    """

    def __init__(
        self,
        base: Model,
        transform: Transform | Sequence[Transform],
        *,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        (self.base,), batch = assemble([base], batch_shape, dtype, device)
        chain = ComposeTransform(
            list(transform) if isinstance(transform, Sequence) else [transform]
        )
        if not all(isinstance(part, Transform) for part in chain.parts) or not chain.bijective:
            raise TypeError(f"transform must be an invertible torch Transform, not {transform!r}.")
        if any(isinstance(part, nn.Module) and list(part.parameters()) for part in chain.parts):
            raise TypeError("The transform has parameters, but a fit would leave them as they are.")
        self.transform, self.n_labels = chain, self.base.n_labels
        self._describe(chain.forward_shape((self.base.n_features,))[-1], batch)

    def named_parts(self) -> dict[str, Model]:
        return {"base": self.base}

    @property
    def _by_column(self) -> bool:
        return self.transform.codomain.event_dim == 0

    def _in_range(self, x: Tensor) -> Tensor:
        codomain = self.transform.codomain
        inside = codomain.check(x)
        # An inverse that clamps its argument would hide the ends of an interval.
        for end in ("lower_bound", "upper_bound"):
            if hasattr(codomain, end):
                inside = inside & (x != getattr(codomain, end))
        return inside

    def _is_invertible(self, x: Tensor) -> Tensor:
        return self._in_range(x := x.double()) & self.transform.inv(x).isfinite()

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Whether x is in range, then x with a stand-in where it is not, and that one's inverse."""
        # A bijection of one column is monotone, so the ends speak for all values.
        whole = self._by_column and holds_at_ends(self._is_invertible, x)
        y = self.transform.inv(x := x.double())
        if whole:
            return x.new_ones(1, 1, dtype=torch.bool), x, y
        if self._by_column:
            inside = self._in_range(x) if all_finite(y) else self._in_range(x) & y.isfinite()
        else:
            inside = (self.transform.codomain.check(x) & y.isfinite().all(-1)).unsqueeze(-1)
        if not all_hold(inside):
            x = x.where(inside, self.transform(x.new_full((self.base.n_features,), _SAFE)))
            y = self.transform.inv(x)
        return inside, x, y

    def _absent(self, x: Tensor) -> Tensor:
        return x.isnan() if self._by_column else x.isnan().all(-1, keepdim=True)

    def own_x(self, index: int, x: Tensor) -> Tensor:
        return self._split(x)[2].masked_fill(self._absent(x), torch.nan)

    def measured(self, x: Tensor) -> Tensor:
        inside, _, y = self._split(x)
        return self.base.measured(y.where(inside, torch.nan)).to(x.dtype)

    def _inverted(self, rows: Rows) -> tuple[Rows, Tensor]:
        """The base's rows, and the log-Jacobian of each."""

        def compute() -> tuple[Rows, Tensor]:
            inside, x, y = self._split(rows.x)
            terms = self.transform.log_abs_det_jacobian(y, x)
            terms = terms if self._by_column else terms.unsqueeze(-1)
            terms = 0 * terms if self.discrete else terms
            if not all_hold(inside):
                absent = self._absent(rows.x)
                terms, y = (
                    terms.where(inside, torch.inf).masked_fill(absent, 0.0),
                    y.masked_fill(absent, torch.nan),
                )
            return rows.but(x=y), terms.sum(-1).neg_()

        return rows.remember((self.token, "inverted"), compute)

    def view(self, index: int, rows: Rows) -> Rows:
        return self._inverted(rows)[0]

    def log_density(self, rows: Rows) -> Tensor:
        own, log_jacobian = self._inverted(rows)
        return self.base.log_density(own) + log_jacobian

    def fuses(self, rows: Rows) -> bool:
        alike = self.base.is_leaf and self.base.n_features == self.n_features
        return alike and rows.x.is_cpu and self.base.fuses(rows)

    def fuse(self, rows: Rows, log_weights: Tensor | None = None) -> Fused | None:
        own, log_jacobian = self._inverted(rows)
        if (fused := self.base.fuse(own, log_weights)) is not None:
            base, unpack = fused.base, fused.unpack
            fused.base = log_jacobian if base is None else base + log_jacobian
            fused.unpack = lambda moments: (unpack(moments),)
        return fused

    def width(self, rows: Rows) -> float:
        if self.base.n_features != self.n_features:
            return super().width(rows)
        return self.base.width(rows) + self.n_features / 8

    def combine(self, rows: Rows, scores: list[Tensor]) -> Tensor:
        return scores[0] + self._inverted(rows)[1]

    def bound(self, rows: Rows, shares: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        q, entropy = super().bound(rows, shares, other)
        return q + weighted_total(self._inverted(rows)[1], shares), entropy

    def log_tails(self, rows: Rows) -> tuple[Tensor, Tensor]:
        inside, x, y = self._split(rows.x)
        rising = self.transform.sign > 0
        beyond = torch.full_like(y, torch.inf).where((rows.x > x) == rising, -torch.inf)
        tails = self.base.log_tails(rows.but(x=y.where(inside, beyond)))
        return tails if rising else tails[::-1]

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        return self.transform(self.base.generate(index, generator, given).double())

    def export(self, given: Tensor | None) -> distributions.Distribution | None:
        base = None if self.discrete else self.base.export(given)
        return base and distributions.TransformedDistribution(base, self.transform.parts)

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        chain, own = self._inside(rows)
        if all(isinstance(step, AffineTransform) for step in chain):
            return self.transform(self.base.fill(own, shares, axes))
        means = mean_of(self.base, chain, own)
        refuse_undefined(type(self).__name__, means, rows, shares)
        return average(means, shares, axes)

    def _inside(self, rows: Rows) -> tuple[Chain, Rows]:
        """The transform's steps, and the rows to impute before them."""
        if not self._by_column:
            refuse_partial_rows(type(self).__name__, rows)
        return list(chain_of(self.transform)), self.view(0, rows)

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        if not self._by_column or self.transform.forward_shape((1,)) != (1,):
            super().narrow(columns, known)
        self.base.narrow(columns, known and self.view(0, known))
        self.n_features = len(columns)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        inside, _, y = self._split(x)
        if (outside := ~inside & ~self._absent(x)).any():
            remedy = f"A {type(self).__name__} takes only values inside {self.transform.codomain}."
            return outside.expand_as(x), remedy
        found = self.base.unsupported(y.where(inside, torch.nan))
        return found and (
            found[0] if self._by_column else found[0].any(-1, True).expand_as(x),
            f"That is before the transform. {found[1]}",
        )

    def tolerates(self, x: Tensor) -> Tensor:
        tolerated = self.base.tolerates(self.own_x(0, x))
        return self._absent(x) & (tolerated if self._by_column else tolerated.all(-1, True))

    def extra_repr(self) -> str:
        return f"transform={self.transform.parts}"


@nonlinear_mean.register
def _of_transformed(model: Transformed, chain: Chain, rows: Rows) -> Tensor:
    inner, own = model._inside(rows)
    return mean_of(model.base, inner + chain, own)


class _OfLogs(Normal):
    """A diagonal normal under torch's names, whose second value is the standard deviation."""

    names = closed_form = ("loc", "scale")
    loc, scale = Reading(), Reading()

    def __init__(self, common: Common, loc: Any, scale: Any, log_scale: Any) -> None:
        Elliptical.__init__(self, common, loc, Scatter.of_scales("diag", scale, log_scale))
        self.scatter.constraint = Positive()


class LogNormal(Transformed):
    """Independent positive values whose logs have mean `loc` and standard deviation `scale`.

    For correlated columns, use `Transformed(Normal(...), ExpTransform())`.

    >>> round(LogNormal(loc=0.0, scale=1.0)(1.0).item(), 4)
    -0.9189
    """

    base: _OfLogs

    def __init__(
        self, *, loc: Any = None, scale: Any = None, log_scale: Any = None, **common: Unpack[Common]
    ) -> None:
        super().__init__(_OfLogs(common, loc, scale, log_scale), ExpTransform())

    @property
    def loc(self) -> Any:
        return self.base.loc

    @property
    def scale(self) -> Any:
        return self.base.scale

    def named_slots(self) -> dict[str, Slot]:
        return self.base.named_slots()

    def _score_directly(self, rows: Rows, log_weights: Tensor | None) -> Fused | None:
        """By a kernel that takes the logs itself. A fit keeps them between passes instead."""
        backend = select_host(rows.x, self.batch_shape.numel(), rows.plan)
        if not (backend and rows.plan.scoring) or self.base.has_modules:
            return None
        linear = monomials.of_logs(self.base.gaussians(log_weights), rows.x.dtype)
        return Fused(backend, rows.x.double(), linear) if linear and linear.covers(rows.x) else None

    def fuse(self, rows: Rows, log_weights: Tensor | None = None) -> Fused | None:
        return self._score_directly(rows, log_weights) or super().fuse(rows, log_weights)

    def log_density(self, rows: Rows) -> Tensor:
        fused = self._score_directly(rows, None)
        return fused.scores() if fused else super().log_density(rows)

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        limits = torch.finfo(self.dtype)
        return super().generate(index, generator, given).clamp(limits.tiny, limits.max)
