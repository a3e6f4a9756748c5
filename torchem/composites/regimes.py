"""An HMM's start: steps go to states by their values, their times or how unsettled they are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..hooks import Share, Start
from .labels import evidence
from .partition import partition

__all__ = ["start_chain"]

# For each restart in turn: the chance of staying that it adds, and whether it goes by volatility.
_TURNS = ((0.5, False), (0.9, False), (0.9, True), (0.0, False))
# The steps over which volatility is averaged.
_WINDOW = 15
# The part of each step that goes to the other states.
_SOFTENING = 1e-3


def _by_time(rows: Rows, k: int) -> Tensor:
    """An equal stretch of each sequence for each state."""
    offsets = rows.offsets().to(rows.x.device)
    owner = torch.repeat_interleave(offsets.diff())
    position = torch.arange(len(rows), device=owner.device) - offsets[owner]
    return k * (2 * position + 1) // (2 * offsets.diff()[owner])


def _by_volatility(points: Tensor, k: int) -> Tensor:
    """Equal shares of the steps, by how far their neighbours lie from the middle."""
    distances = (points - points.median(0).values).abs().double()
    level = (distances / distances.mean(0)).nansum(1)[None]
    smooth = torch.nn.functional.avg_pool1d(
        level, _WINDOW, 1, _WINDOW // 2, count_include_pad=False
    )
    return k * smooth[0].argsort().argsort() // len(points)


def _start_emissions(
    hmm: Any, start: Start, share: Share, states: Callable[[Rows], Tensor] | None
) -> Tensor:
    """As a mixture's components, or from given states. Returns each state's count."""
    k = hmm.n_components

    def steps(rows: Rows) -> Rows:
        labels = rows.labels if states is None else evidence(states(rows), k).T + _SOFTENING / k
        return rows.but(step=None, labels=labels)

    data = start.data.through(steps, start.data.spread)
    start = replace(start, data=data, sample=steps(start.sample))
    divided, counts = partition(hmm, start, share)
    hmm.emissions.initialize(start.below(hmm.below, start.request.spread), divided)
    return counts


def start_chain(hmm: Any, start: Start, share: Share) -> None:
    k, free = hmm.n_components, start.sample.labels is None and hmm.emissions.centres() is None
    timed = free and hmm.is_left_to_right()
    counts = _start_emissions(
        hmm, start, share, (lambda rows: _by_time(rows, k)) if timed else None
    )
    turn = torch.arange(hmm.batch_shape.numel(), device=counts.device) * start.varied
    stay, volatile = (
        counts.new_tensor(_TURNS)[turn % len(_TURNS)].view(*hmm.batch_shape, 2).unbind(-1)
    )
    if free and start.varied and not timed:  # k-means finds no regimes that differ only in spread
        slots = {slot: slot.read() for slot in hmm.emissions.find() if slot in start.request.slots}
        _start_emissions(hmm, start, share, lambda rows: _by_volatility(hmm.points(rows).x, k))
        for slot, raw in slots.items():
            slot.write(
                raw, (volatile == 0).view(stay.shape + (1,) * (len(slot.batch_shape) - stay.ndim))
            )
    shares, stay = 0.9 * counts / counts.sum(-1, keepdim=True) + 0.1 / k, stay[..., None, None]
    matrix = shares.unsqueeze(-2) * (1 - stay) + torch.ones_like(shares).diag_embed() * stay
    if (gate := hmm.moves.predictors().get("probs")) is not None:
        gate.start_at(matrix.log(), start.request.slots, start.sample.given)
    elif (slot := hmm.moves.slots["probs"]) in start.request.slots:
        slot.assign(matrix)
