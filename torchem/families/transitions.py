"""A Markov chain's transition matrix: one categorical for each state that is left."""

from typing import Any

import torch
from torch import Tensor

from ..hooks import Request
from ..numerics import all_hold, weighted_total
from ..parameters import Placement, Simplex
from ..priors import Conjugate
from .arguments import Argument
from .base import Family
from .categorical import Categorical

__all__ = ["Transitions", "log_stationary", "occupancy"]

_STATIONARY_STEPS = 20


def _identity(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def _fundamental(matrix: Tensor) -> Tensor:
    """The inverse of I - A + 1, whose columns add up to the stationary distribution."""
    return torch.linalg.inv_ex(_identity(matrix) - matrix + 1)[0]


def log_stationary(matrix: Tensor) -> Tensor:
    probs = _fundamental(matrix).sum(-2)
    return probs.clamp_min(1e-300).log().masked_fill(probs < 1e-15, -torch.inf)


def occupancy(initial: Tensor, matrix: Tensor, length: Any) -> Tensor:
    """Each state's share of the steps, in sequences whose mean length is given."""
    system = _identity(matrix) - (1 - 1 / length) * matrix
    return (torch.linalg.solve_ex(system.mT, initial.unsqueeze(-1))[0][..., 0] / length).clamp_min(
        0
    )


class Transitions(Categorical):
    def __init__(self, k: int, batch: torch.Size, placement: Placement, **forms: Any) -> None:
        argument = Argument(Simplex(), forms, noise=0.0)
        Family.__init__(self, k, batch, probs=argument.build(batch, (k, k), placement))
        self.n_categories = k

    def maximize_stationary(self, pairs: Tensor, first: Tensor, request: Request) -> None:
        """The M-step when the first states, too, are draws from this chain's limit.

        It iterates the condition for a maximum, and halves any step that does not gain.
        """
        if (slot := self.slots["probs"]) not in request.slots:
            return
        if isinstance(prior := self.priors.get("probs"), Conjugate):
            pairs = pairs + prior.pseudo_counts(slot)

        def objective(matrix: Tensor) -> Tensor:
            return weighted_total(matrix.log(), pairs).sum(-1) + weighted_total(
                log_stationary(matrix), first
            )

        matrix = slot()
        best, length = objective(matrix), torch.ones_like(matrix[..., :1, :1])
        for _ in range(_STATIONARY_STEPS):
            limit = log_stationary(matrix).exp()
            pull = (_fundamental(matrix) @ (first / limit).where(limit > 0, 0.0).unsqueeze(-1)).mT
            counts = pairs + matrix * limit.unsqueeze(-1) * (pull - pull.amin(-1, keepdim=True))
            leaving = counts.sum(-1, keepdim=True)
            trial = matrix.lerp(
                (counts / leaving).where(leaving > request.negligible, matrix), length
            )
            reached = objective(trial)
            gained, settled = (reached > best)[..., None, None], (reached - best).abs() < 1e-12
            matrix, best = trial.where(gained, matrix), reached.fmax(best)
            length = length.where(gained, length / 2)
            if all_hold(settled):
                break
        slot.assign(matrix)
