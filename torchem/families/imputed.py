"""The two cases in which a missing value has no mean to take its place."""

from torch import Tensor

from ..data import Rows
from ..numerics import hides_values

__all__ = ["refuse_partial_rows", "refuse_undefined"]


def refuse_partial_rows(name: str, rows: Rows) -> None:
    """For a model that sees a row whole or not at all."""
    missing = rows.x.isnan()
    if not hides_values() and (missing.any(-1) & ~missing.all(-1)).any():
        raise ValueError(
            f"This {name} observes a row whole or not at all, so it cannot impute a part of one. "
            "Set the whole row to NaN."
        )


def refuse_undefined(name: str, means: Tensor, rows: Rows, shares: Tensor) -> None:
    """NaN in `means`, `(*batch, n, D)`, is an error where a row of some weight needs it."""
    needed = shares > 0
    if rows.given is not None:  # NaN covariates give NaN, as everywhere
        needed = needed & rows.given.reshape(len(rows), -1).isfinite().all(-1)
    if not hides_values() and (means.isnan() & rows.x.isnan() & needed.unsqueeze(-1)).any():
        raise ValueError(
            f"This {name} has no mean that can be computed, since its tails are too heavy. Take "
            "the median of sample() instead."
        )
