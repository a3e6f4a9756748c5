"""The structures of a covariance. Tying is separate: a batch axis of size one."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions, nn

from ..draws import draw, rows_at
from ..numerics import invert_lower, is_traced, may_hold
from ..parameters import (
    LONGEST_LOG_STEP,
    Constraint,
    Diagonal,
    Factors,
    Information,
    OfFactors,
    OfMean,
    OfWhitener,
    Placement,
    Positive,
    PositiveDefinite,
    Variances,
    as_value,
)
from ..statistics import Bordered
from . import surveys
from .arguments import Argument, check, resolve_size
from .gaps import Gaps

__all__ = ["STRUCTURES", "LowRank", "Scatter", "Structure"]

_FEW_COLUMNS = 3
_LARGEST_LOG_SCALE = 40.0


class Structure:
    """A variance for each column. The other structures override what differs."""

    constraint = Variances()
    full = False
    # Axes of one covariance as users see it.
    ndim = 1
    rank = 0

    def event_shape(self, d: int) -> tuple[int, ...]:
        return (d,)

    def from_user(self, value: Tensor, d: int) -> Tensor:
        return value if value.ndim else value[None]

    def to_user(self, value: Tensor) -> Tensor:
        return value

    def over_columns(self, variances: Tensor) -> Tensor:
        """Variances `(..., D)` in the shape of `log_scales`."""
        return variances

    def log_marginal_scales(self, raw: Tensor) -> Tensor:
        """Half the log of the covariance's diagonal."""
        return raw

    def precisions(self, raw: Tensor, d: int) -> Tensor:
        """The diagonal of the inverse."""
        return (-2 * raw).exp()

    def whitening(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """The kernels' whitener, after the logs of its diagonal's reciprocals."""
        return self.constraint.log_scales(raw), self.constraint.whitener(raw)

    def from_variances(self, variances: Tensor, generator: torch.Generator) -> Tensor:
        """The raw values of a start with about this diagonal."""
        return self.constraint.to_raw(self.over_columns(variances))

    def scaled(self, raw: Tensor, log_factor: Tensor) -> Tensor:
        """With all standard deviations times a factor for each model."""
        return raw + log_factor.unsqueeze(-1)

    def survey(self, raw: Tensor, z: Tensor, gaps: Gaps | None) -> surveys.Survey:
        """`raw` has an axis for the rows."""
        return surveys.of_diagonal(raw.mT, z, gaps)

    def narrow(
        self, raw: Tensor, d: int, columns: list[int], conditions: bool
    ) -> tuple["Structure", Tensor]:
        """The covariance of some columns, alone or given the others."""
        return self, raw if raw.shape[-1] == 1 else raw[..., columns]

    def normal(self, mean: Tensor, raw: Tensor) -> distributions.Distribution:
        # torch squares the scale, which may leave the range of float32.
        extreme = raw.is_cpu and not is_traced() and (raw.abs() > _LARGEST_LOG_SCALE).any()
        scale = raw.exp() if extreme else raw.exp().to(mean.dtype)
        return distributions.Independent(distributions.Normal(mean.to(scale.dtype), scale), 1)

    def bounds(self, log_floor: Tensor) -> Tensor:
        """Lower bounds on the raw values."""
        return log_floor

    def estimate(self, covariance: Tensor, squares: Tensor, floor: Tensor, eps: float) -> Tensor:
        """The raw values that maximise the likelihood, given a sample covariance and the floor.

        `squares` is the diagonal before centring, which bounds what rounding has done to it.
        `eps` is the parameters' precision.
        """
        variances = self.over_columns(torch.add(covariance, squares, alpha=4e-15))
        return self.constraint.to_raw(torch.maximum(variances, floor))

    def palette(self, raw: Tensor) -> Tensor:
        """What `colour` needs of a flat batch."""
        return raw.exp()

    def colour(self, palette: Tensor, index: Tensor, noise: Tensor, generator: Any) -> Tensor:
        """Give standard normal rows the covariances at `index`."""
        return noise.mul_(rows_at(palette, index))

    def information(
        self, raw: Tensor, d: int, count: Tensor, pooled: Tensor
    ) -> tuple[Information, Information]:
        """Of the mean and of the covariance, from their counts `(*batch, 1)`."""
        of_scale = Diagonal(pooled * (2 * d // raw.shape[-1]), LONGEST_LOG_STEP)
        return Diagonal(count * (-2 * raw).exp()), of_scale


class Spherical(Structure):
    ndim = 0

    def event_shape(self, d: int) -> tuple[int, ...]:
        return (1,)

    def from_user(self, value: Tensor, d: int) -> Tensor:
        return value[..., None]

    def to_user(self, value: Tensor) -> Tensor:
        return value[..., 0]

    def over_columns(self, variances: Tensor) -> Tensor:
        return variances.mean(-1, keepdim=True)


class Full(Structure):
    """The likelihood factors into a regression of each column on those before it.

    Clamping each residual variance is therefore the exact maximum above the floor.
    """

    constraint: PositiveDefinite = PositiveDefinite()
    full = True
    ndim = 2

    def event_shape(self, d: int) -> tuple[int, ...]:
        return (d, d)

    def from_user(self, value: Tensor, d: int) -> Tensor:
        if value.ndim == 0 or value.shape == (1,):
            return value.expand(d).diag_embed()
        if value.shape[-2:] != (d, d):
            raise ValueError(
                f"A full covariance has shape (..., {d}, {d}), not {tuple(value.shape)}. For "
                "variances alone, pass covariance_type='diag'."
            )
        return value

    def to_user(self, value: Tensor) -> Tensor:
        """Rounding can leave a nearly singular matrix indefinite; its diagonal then rounds up."""
        if value.dtype not in (torch.float32, torch.float64):
            return value
        slack = 4 * math.sqrt(value.shape[-1]) * torch.finfo(value.dtype).eps
        margin = (slack * value.detach().diagonal(dim1=-2, dim2=-1)).diag_embed()
        at_risk = torch.linalg.cholesky_ex(value.detach() - margin).info != 0
        return value + margin * at_risk[..., None, None]

    def log_marginal_scales(self, raw: Tensor) -> Tensor:
        return torch.linalg.vector_norm(invert_lower(self.constraint.whitener(raw)), dim=-1).log()

    def precisions(self, raw: Tensor, d: int) -> Tensor:
        return self.constraint.whitener(raw).square().sum(-2)

    def from_variances(self, variances: Tensor, generator: torch.Generator) -> Tensor:
        return (variances.log() / 2).diag_embed()

    def scaled(self, raw: Tensor, log_factor: Tensor) -> Tensor:
        return raw + log_factor.unsqueeze(-1).expand(*log_factor.shape, raw.shape[-1]).diag_embed()

    def survey(self, raw: Tensor, z: Tensor, gaps: Gaps | None) -> surveys.Survey:
        if raw.shape[-3] != 1:
            return surveys.of_row_whiteners(self.constraint.whitener(raw), z, gaps)
        return surveys.of_whitener(self.constraint.whitener(raw.squeeze(-3)), z, gaps)

    def narrow(
        self, raw: Tensor, d: int, columns: list[int], conditions: bool
    ) -> tuple[Structure, Tensor]:
        # By QR, which unlike forming the covariance does not square its condition number.
        order = [column for column in range(d) if column not in columns] * conditions + columns
        upper = torch.linalg.qr(invert_lower(self.constraint.whitener(raw))[..., order, :].mT).R
        upper = upper[..., -len(columns) :, -len(columns) :]
        raw = self.constraint.from_factor(
            (upper * upper.diagonal(dim1=-2, dim2=-1).sign()[..., None]).mT
        )
        return (self, raw) if len(columns) > 1 else (OneByOne(), raw[..., 0])

    def normal(self, mean: Tensor, raw: Tensor) -> distributions.Distribution:
        factor = invert_lower(self.constraint.whitener(raw)).to(mean.dtype)
        return distributions.MultivariateNormal(mean, scale_tril=factor)

    def bounds(self, log_floor: Tensor) -> Tensor:
        diagonal = torch.eye(log_floor.shape[-1], dtype=torch.bool, device=log_floor.device)
        return log_floor[..., None].where(diagonal, -torch.inf)

    def estimate(self, covariance: Tensor, squares: Tensor, floor: Tensor, eps: float) -> Tensor:
        # A ridge below rounding keeps the regressions on collinear columns bounded.
        root_d = math.sqrt(squares.shape[-1])
        diagonal = covariance.diagonal(dim1=-2, dim2=-1)
        ridge = torch.add(4e-15 * root_d * squares, floor, alpha=1e5 * eps)
        diagonal.add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(covariance, upper=True)
        if may_hold(failed):
            diagonal.add_(squares, alpha=2e-6 * root_d).add_(floor)
            factor = factor.where(
                failed[..., None, None] == 0, torch.linalg.cholesky_ex(covariance, upper=True).L
            )
        raw = self.constraint.from_factor(factor.mT)
        log_scales = self.constraint.log_scales(raw)
        variances = (2 * log_scales).exp()
        if may_hold(variances < 1e-4 * diagonal):
            # Large coefficients magnify the ridge. Keep only what rounding really adds.
            excess = ridge - (4e-16 * root_d + eps * eps) * squares
            variances -= (raw.tril(-1).square() @ excess.unsqueeze(-1)).squeeze(-1) + excess
        log_scales.copy_(torch.maximum(variances, floor).log()).mul_(0.5)
        return raw

    def palette(self, raw: Tensor) -> Tensor:
        """Whiteners, or for a few columns their inverses."""
        whiteners = self.constraint.whitener(raw)
        return invert_lower(whiteners) if raw.shape[-1] <= _FEW_COLUMNS else whiteners

    def colour(self, palette: Tensor, index: Tensor, noise: Tensor, generator: Any) -> Tensor:

        def coloured(whitener: Tensor, rows: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(whitener.mT, rows, upper=True, left=False)

        if noise.shape[1] <= _FEW_COLUMNS:
            return (rows_at(palette, index) * noise.unsqueeze(1)).sum(-1)
        if len(palette) == 1:
            return coloured(palette[0], noise)
        # One solve for each covariance, since gathering a matrix for each row is D times larger.
        parts = zip(palette, noise.split(index.bincount(minlength=len(palette)).tolist()))
        in_order = torch.cat(
            [coloured(whitener, rows) if len(rows) else rows for whitener, rows in parts]
        )
        return noise.index_copy_(0, index.int().argsort(stable=True), in_order)

    def information(
        self, raw: Tensor, d: int, count: Tensor, pooled: Tensor
    ) -> tuple[Information, Information]:
        whitener = self.constraint.whitener(raw)
        return OfMean(whitener, count), OfWhitener(whitener, pooled[..., None])


class OneByOne(Structure):
    """A full covariance of one column, which needs no linear algebra."""

    ndim = 2

    def from_user(self, value: Tensor, d: int) -> Tensor:
        return _FULL.from_user(value, d)[..., 0]

    def to_user(self, value: Tensor) -> Tensor:
        return value[..., None]


class LowRank(Structure):
    """A few factors and a variance for each column. Many columns never form a D by D matrix."""

    constraint = Factors()
    ndim = 2

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def event_shape(self, d: int) -> tuple[int, ...]:
        return (d, 1 + self.rank)

    def from_user(self, value: Tensor, d: int) -> Tensor:
        return value.new_zeros(())  # the constraint refuses it

    def log_marginal_scales(self, raw: Tensor) -> Tensor:
        return ((2 * raw[..., 0]).exp() + raw[..., 1:].square().sum(-1)).log() / 2

    def whitening(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        precisions = (-raw[..., :1]).exp()
        factor = surveys.precision_root((raw[..., 1:] * precisions).mT)  # of I + U Uᵀ
        log_scales = raw[..., 0] + factor.diagonal(dim1=-2, dim2=-1).log()
        return log_scales, invert_lower(factor) * precisions.mT

    def _posterior(self, unitless: Tensor) -> Tensor:
        """The inverse of the Cholesky factor of the factors' posterior precision."""
        return invert_lower(surveys.precision_root(unitless))

    def precisions(self, raw: Tensor, d: int) -> Tensor:
        unitless = raw[..., 1:] * (-raw[..., :1]).exp()
        explained = (unitless @ self._posterior(unitless).mT).square().sum(-1)
        return (1 - explained) * (-2 * raw[..., 0]).exp()

    def from_variances(self, variances: Tensor, generator: torch.Generator) -> Tensor:
        shape, halves = (*variances.shape, self.rank), variances.unsqueeze(-1) / 2
        directions = torch.randn(shape, generator=generator, device="cpu").to(variances)
        return torch.cat([halves.log() / 2, directions * (halves / self.rank).sqrt()], -1)

    def scaled(self, raw: Tensor, log_factor: Tensor) -> Tensor:
        log_factor = log_factor[..., None, None]
        return torch.cat([raw[..., :1] + log_factor, raw[..., 1:] * log_factor.exp()], -1)

    def survey(self, raw: Tensor, z: Tensor, gaps: Gaps | None) -> surveys.Survey:
        return surveys.of_factors(raw.squeeze(-3), z, gaps)

    def narrow(
        self, raw: Tensor, d: int, columns: list[int], conditions: bool
    ) -> tuple[Structure, Tensor]:
        kept, known = raw[..., columns, :], raw[..., [j for j in range(d) if j not in columns], :]
        if conditions:
            kept[..., 1:] = (
                kept[..., 1:] @ self._posterior(known[..., 1:] * (-known[..., :1]).exp()).mT
            )
        return self, kept

    def normal(self, mean: Tensor, raw: Tensor) -> distributions.Distribution:
        loadings, noise = raw[..., 1:].to(mean.dtype), (2 * raw[..., 0]).exp().to(mean.dtype)
        return distributions.LowRankMultivariateNormal(mean, loadings, noise)

    def bounds(self, log_floor: Tensor) -> Tensor:
        return nn.functional.pad(log_floor.unsqueeze(-1), (0, self.rank), value=-torch.inf)

    def loadings(self, sums: Bordered, mean: Tensor, centred: bool) -> Tensor:
        """The regression on the factors, times the root of their own scatter.

        Fitting that scatter too, and folding it in, converges much faster than plain EM.
        """
        origin = sums.inputs.mean() if centred else torch.zeros_like(sums.inputs.origin)
        sums = sums.about(origin, mean)
        factor = torch.linalg.cholesky_ex(sums.inputs.second).L
        return torch.linalg.solve_triangular(
            factor.mT, sums.cross, upper=True, left=False
        ).nan_to_num(0.0, 0.0, 0.0)

    def palette(self, raw: Tensor) -> Tensor:
        """The noise's scales and then the loadings, `(1 + rank, M, D)`."""
        return torch.cat([raw[..., :1].exp(), raw[..., 1:]], -1).movedim(-1, 0).contiguous()

    def colour(self, palette: Tensor, index: Tensor, noise: Tensor, generator: Any) -> Tensor:
        noise = super().colour(palette[0], index, noise, generator)
        factors = draw("normal", (len(index), self.rank), noise.dtype, noise.device, generator)
        if palette.shape[1] == 1:
            return noise.addmm_(factors, palette[1:, 0])
        for loadings, factor in zip(palette[1:], factors.split(1, 1)):
            noise.addcmul_(rows_at(loadings, index), factor)
        return noise

    def information(
        self, raw: Tensor, d: int, count: Tensor, pooled: Tensor
    ) -> tuple[Information, Information]:
        both = OfFactors(raw, count.unsqueeze(-1))
        return both, both


_FULL, _DIAGONAL, _SPHERICAL = Full(), Structure(), Spherical()
STRUCTURES = {
    "full": _FULL,
    "diag": _DIAGONAL,
    "spherical": _SPHERICAL,
    "tied": _FULL,
    "tied_diag": _DIAGONAL,
    "tied_spherical": _SPHERICAL,
}


class Scatter(NamedTuple):
    """The keywords that describe a covariance."""

    kind: str
    matrix: Any = None
    log_scale: Any = None
    rank: int | None = None
    loadings: Any = None
    noise: Any = None

    @staticmethod
    def of_scales(
        kind: str, scale: Any, log_scale: Any, matrix: Any = None, *factors: Any
    ) -> "Scatter":
        """With standard deviations as one more form."""
        if scale is not None:
            logs = Argument(Positive(), {"scale": scale, "log_scale": log_scale}).raw
            if logs is None:
                raise TypeError("Give a module as log_scale=.")
            # A list leaves the dtype open, as the user's own value does unless it is float64.
            log_scale = (
                logs if Placement.of(None, None, scale).dtype == torch.float64 else logs.tolist()
            )
        return Scatter(kind, matrix, log_scale, *factors)

    @property
    def tied(self) -> bool:
        return self.kind.startswith("tied")

    def sizes(self) -> list[int]:
        """The number of columns, as far as the values show it."""
        if self.kind not in (kinds := [*STRUCTURES, "low_rank"]):
            raise ValueError(f"covariance_type must be one of {kinds}, not {self.kind!r}.")
        of_factors = any(value is not None for value in (self.rank, self.loadings, self.noise))
        if of_factors != (self.kind == "low_rank"):
            raise ValueError("covariance_type='low_rank' goes with rank=, or loadings= and noise=.")
        if self.kind.endswith("spherical"):
            return []
        values = {"covariance": self.matrix, "log_scale": self.log_scale, "noise": self.noise}
        found = [Argument(Constraint(), {name: value}).sizes() for name, value in values.items()]
        found.append(Argument(Constraint(), {"loadings": self.loadings}).sizes(-2))
        return [size for sizes in found for size in sizes]

    def resolve(self, name: str, d: int) -> tuple[Structure, Argument]:
        """The structure, and the argument for its slot."""
        if self.kind == "low_rank":
            return self._of_factors(name, d)
        structure = OneByOne() if STRUCTURES[self.kind].full and d == 1 else STRUCTURES[self.kind]
        forms = {name: self.matrix, "log_scale": self.log_scale}
        if any(isinstance(value, nn.Module) for value in forms.values()):
            if structure.full:
                raise ValueError(
                    "A module can give variances, but no matrix: pass covariance_type='diag'."
                )
        elif self.matrix is not None:
            forms[name] = structure.from_user(as_value(self.matrix, name), d)  # type: ignore[arg-type]
        argument = Argument(structure.constraint, forms, noise=0.0, tied=self.tied)
        if (raw := argument.raw) is not None:
            if self.log_scale is not None:
                raw = raw.unsqueeze(-1) if not structure.ndim else torch.atleast_1d(raw)
                raw = raw.expand(*raw.shape[:-1], d).diag_embed() if structure.full else raw
            event_ndim = len(structure.event_shape(d))
            argument.raw = (
                raw.unsqueeze(-event_ndim - 1) if self.tied and raw.ndim > event_ndim else raw
            )
        return structure, argument

    def _of_factors(self, name: str, d: int) -> tuple[Structure, Argument]:
        loadings, noise = as_value(self.loadings, "loadings"), as_value(self.noise, "noise")
        if (
            self.matrix is not None
            or self.log_scale is not None
            or (loadings is None) != (noise is None)
        ):
            raise ValueError(
                "A low-rank covariance starts from both loadings= and noise=, or neither."
            )
        if loadings is not None and loadings.ndim < 2:
            raise ValueError(f"loadings must be (..., {d}, rank), not {tuple(loadings.shape)}.")
        rank = resolve_size(
            "rank", self.rank, *(() if loadings is None else loadings.shape[-1:]), default=None
        )
        argument = Argument(Factors(), {name: None}, noise=0.1)
        if loadings is not None and noise is not None:
            log_scales = check(Variances(), noise, "noise").unsqueeze(-1)
            log_scales, loadings = torch.broadcast_tensors(log_scales, loadings)
            argument.raw = torch.cat([log_scales[..., :1], loadings], -1)
        return LowRank(rank), argument
