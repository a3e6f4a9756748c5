"""What a fit reports."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from ..model import Model

__all__ = ["Fit", "FitWarning", "Progress", "Repair", "Status"]

Status = Literal["converged", "max_iter", "stopped", "decreased", "stalled", "diverged"]

_MEANINGS = {
    "floor": "has a variance at the floor: its rows are too few, repeated, constant in a column "
    "or collinear",
    "singular": "is nearly singular on a few rows",
    "empty": "is empty: fewer components or another start may suit the data",
    "limit": "has a value that runs to infinity: its limit, a Poisson or a normal, fits as well",
    "separation": "has no maximum: covariates separate the outcomes, or pick out rows that are "
    "all 0 or all censored, so weights run to infinity unless they have a prior",
}


class FitWarning(UserWarning):
    """A fit did not converge, or its result is degenerate."""


class Repair(NamedTuple):
    """One kind of degeneracy in one parameter.

    Attributes:
        kind: "floor", "singular", "empty", "limit" or "separation".
        parameter: its path, such as "components.covariance".
        components: the index of each one that is affected, with any batch axes first.
    """

    kind: str
    parameter: str
    components: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        names = [str(index[0] if len(index) == 1 else index) for index in self.components[:8]]
        more = f" and {len(self.components) - 8} more" if len(self.components) > 8 else ""
        subject = f"Component {', '.join(names)}{more}" if self.components[0] else "The model"
        return f"{subject} {_MEANINGS[self.kind]} ({self.parameter})."


class Progress(NamedTuple):
    """What a callback receives after each iteration, while `model` holds its parameters."""

    model: Model
    n_iter: int
    log_likelihood: Tensor
    n: float


@dataclass(frozen=True)
class Fit:
    """The result of `em`, `mle` and `GEMTrainer.fit`.

    Attributes:
        log_likelihood: the total at the returned parameters, `(*batch_shape,)`, in float64.
        history: the total objective, which includes any log-prior, `(n_iter + 1, *batch_shape)`.
            Entry 0 is the start.
        status: "converged"; "max_iter"; "stopped" by the callback or by validation; "stalled" if
            no step gains although the gradient promises much; "decreased" if a method that should
            only climb fell; "diverged" if the objective stopped being finite. After either of the
            last two, the model keeps the iteration before.
        repairs: what is degenerate in the result.
        statuses: each model's own, for the flattened batch. `status` is the worst.
        held_out: the mean log-likelihood of the validation data, at each entry of `history`.
    """

    log_likelihood: Tensor
    history: Tensor
    status: Status
    repairs: tuple[Repair, ...]
    statuses: tuple[Status, ...] = ()
    held_out: Tensor | None = None

    @property
    def n_iter(self) -> int:
        return len(self.history) - 1

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    def __repr__(self) -> str:
        total = self.log_likelihood
        shown = f"{total.item():.6f}" if not total.ndim else repr(total)
        repairs = f", repairs={self.repairs}" if self.repairs else ""
        return f"Fit(status={self.status!r}, n_iter={self.n_iter}, log_likelihood={shown}{repairs})"
