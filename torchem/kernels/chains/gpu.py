"""The sweep as a Triton kernel: one program for each model and chain."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Tile

from ..gpu.launch import launch
from .scan import torch_sweep

__all__ = ["triton_sweep"]

# A transition matrix has to fit a program's registers.
_MOST_STATES = 128


@triton.jit
def sweep(
    scores: Tile, matrices: Tile, after: Tile, incoming: Tile, first: Tile, lengths: Tile,
    out: Tile, n: int, k: int, chains: int, n_matrices: int,
    FIXED: tl.constexpr, MAXIMIZE: tl.constexpr, KEEP: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """The states lie on the last axis of every array."""
    program = tl.program_id(0).to(tl.int64)
    model, chain, states = program // chains, program % chains, tl.arange(0, BK)
    real = states < k
    cells, inside = states[:, None] * k + states[None, :], real[:, None] & real[None, :]
    matrices += model * n_matrices * k * k
    matrix = tl.load(matrices + cells, inside, -float("inf"))
    message = tl.load(incoming + program * k + states, real, -float("inf"))
    start = tl.load(first + chain)
    for t in range(tl.load(lengths + chain)):
        row = (model * n + start + t) * k + states
        if KEEP:
            tl.store(out + row, message, real)
        if not FIXED:
            which = tl.load(after + start + t)
            matrix = tl.load(matrices + which * k * k + cells, inside, -float("inf"))
        terms = (message + tl.load(scores + row, real, 0.0))[:, None] + matrix
        message = tl.max(terms, 0)
        if not MAXIMIZE:
            shift = tl.where(message > -float("inf"), message, 0.0)
            message += tl.log(tl.maximum(tl.sum(tl.exp(terms - shift[None, :]), 0), 1.0))
    if not KEEP:
        tl.store(out + program * k + states, message, real)


def triton_sweep(
    scores: Tensor, matrices: Tensor, after: Tensor, incoming: Tensor, first: Tensor,
    lengths: Tensor, maximize: bool, keep: bool,
) -> Tensor:  # fmt: skip
    """As `torch_sweep`."""
    m, k, n = scores.shape
    if k > _MOST_STATES:
        return torch_sweep(scores, matrices, after, incoming, first, lengths, maximize, keep)
    out = scores.new_empty(m, n if keep else len(first), k)
    arrays = (
        t.to(scores.device).contiguous() for t in (scores.mT, matrices, after, incoming.mT, first)
    )
    size = max(2, triton.next_power_of_2(k))
    launch(
        sweep, m * len(first), *arrays, lengths.to(scores.device, torch.int32), out, n, k,
        len(first), matrices.shape[1], warps=min(16, max(1, size * size // 512)),
        FIXED=matrices.shape[1] == 1, MAXIMIZE=maximize, KEEP=keep, BK=size,
    )  # fmt: skip
    return out.mT
