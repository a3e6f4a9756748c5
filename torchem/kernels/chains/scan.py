"""Inference on any device from one primitive, a sweep of float64 log-messages along many chains.

Long sequences are cut into segments that run side by side. With `torch_sweep` all of it is
differentiable, and it is the oracle for the CPU kernels.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics import is_traced, log_sum_exp, normalize
from ..chunks import chunk_size
from .chain import BY_SEQUENCE, BY_STEP, Chain, Smoothed

__all__ = ["Scan", "path_scores", "torch_sweep"]

# The numbers whose arithmetic takes as long as launching one step, and the most in one step.
_HOST_STEP, _DEVICE_STEP, _LARGEST_STEP = 1 << 14, 1 << 21, 1 << 24
_SHORTEST_CUT = 64

# See `torch_sweep`.
Sweep = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool, bool], Tensor]


def torch_sweep(
    scores: Tensor, matrices: Tensor, after: Tensor, incoming: Tensor, first: Tensor,
    lengths: Tensor, maximize: bool, keep: bool,
) -> Tensor:  # fmt: skip
    """At each step add its scores to the message, then pass it through `matrices[:, after[step]]`.

    Chain c starts from `incoming[:, :, c]` at step `first[c]`; `first` and `lengths` are on the
    host. With `keep`, the chains tile the steps, and the result is the message that reaches each
    one, `(M, K, n)`. Otherwise it is the message that leaves each chain, `(M, K, C)`.
    """
    order, device = lengths.argsort(descending=True, stable=True), scores.device
    counts = len(lengths) - lengths.bincount().cumsum(0)
    # torch 2.6 has no tolist() inside a function transform.
    alive = list(map(int, counts)) if is_traced() else counts.tolist()
    steps = torch.cat([first[order[:count]] + t for t, count in enumerate(alive)]).to(device)
    message, reached, left = incoming[..., order.to(device)], [], []
    into = matrices.permute(0, 3, 2, 1)
    fixed = matrices.shape[1] == 1
    own = [into] * len(alive) if fixed else into[..., after[steps]].split(alive, -1)
    for score, matrix, count in zip(scores[..., steps].split(alive, -1), own, alive[1:]):
        reached.append(message if keep else message[..., :0])
        terms = (message + score).unsqueeze(1) + matrix
        message = terms.amax(-2) if maximize else log_sum_exp(terms)
        if count < message.shape[-1]:
            left.append(message[..., count:])
            message = message[..., :count]
    if keep:
        return torch.cat(reached, -1)[..., steps.argsort()]
    return torch.cat(left[::-1], -1)[..., order.argsort().to(device)]


def _owners(chain: Chain) -> Tensor:
    """The sequence of each step."""
    return torch.repeat_interleave(chain.offsets.diff()).to(chain.scores.device)


def _matrices(chain: Chain) -> Tensor:
    """The index of the matrix that leads into each step."""
    if chain.varies == BY_SEQUENCE:
        return _owners(chain)
    return torch.arange(chain.scores.shape[-1], device=chain.scores.device) * (
        chain.varies == BY_STEP
    )


def _pairings(chain: Chain) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Chunks of the steps that follow another, with their matrices' indices and `(M, c, K, K)`."""
    follows = torch.ones(chain.scores.shape[-1], dtype=torch.bool, device="cpu")
    follows[chain.offsets[:-1]] = False
    steps, which = follows.nonzero()[:, 0].to(chain.scores.device), _matrices(chain)
    for part in steps.split(chunk_size(steps, chain.transitions[:, 0].numel())):
        fixed = chain.transitions.shape[1] == 1
        yield part, which[part], chain.transitions if fixed else chain.transitions[:, which[part]]


def path_scores(chain: Chain, paths: Tensor) -> Tensor:
    """The total score of each sequence's path, `(M, S)`, for paths `(M, n)`."""
    first, k = chain.offsets[:-1].to(paths.device), chain.scores.shape[1]
    cells = (_matrices(chain) * k + paths.roll(1, 1)) * k + paths
    terms = chain.transitions.flatten(1).gather(1, cells).index_fill(1, first, 0.0)
    terms = terms + chain.scores.gather(1, paths[:, None])[:, 0]
    return chain.initial.gather(2, paths[:, first, None])[..., 0].index_add(
        1, _owners(chain), terms
    )


@dataclass
class Scan:
    """A backend. Its methods are those of `chains.cpu`."""

    sweep: Sweep

    def _reaching(
        self, scores: Tensor, matrices: Tensor, after: Tensor, incoming: Tensor, lengths: Tensor,
        maximize: bool,
    ) -> Tensor:  # fmt: skip
        (m, k, n), longest, device = scores.shape, int(lengths.max()), scores.device
        first, work = lengths.cumsum(0) - lengths, m * n * k**3
        cheap = work < longest * (_HOST_STEP if scores.is_cpu else _DEVICE_STEP)
        size = max(math.isqrt(longest), work // _LARGEST_STEP)
        if cheap and longest > _SHORTEST_CUT:
            # Each segment is one step of a shorter chain, whose matrix comes from K unit messages.
            counts = -(-lengths // size)
            owner, own_first = torch.repeat_interleave(counts), counts.cumsum(0) - counts
            done = (torch.arange(len(owner), device="cpu") - own_first[owner]) * size
            first, lengths = first[owner] + done, (lengths[owner] - done).clamp_max(size)
            units = torch.eye(k, dtype=torch.float64, device=device).log().repeat(m, 1, len(owner))
            chains = first.repeat_interleave(k), lengths.repeat_interleave(k)
            across = self.sweep(scores, matrices, after, units, *chains, maximize, False)
            across = across.unflatten(-1, (-1, k)).movedim(1, -1)
            nothing, each = (
                scores.new_zeros(m, k, len(owner)),
                torch.arange(len(owner), device=device),
            )
            incoming = self.sweep(
                nothing, across, each, incoming, own_first, counts, maximize, True
            )
        return self.sweep(scores, matrices, after, incoming, first, lengths, maximize, True)

    def _forward(self, chain: Chain, maximize: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """The scores less each step's highest, the messages that include them, and the totals."""
        device = chain.scores.device
        peak = chain.scores.detach().double().amax(1, keepdim=True).clamp_min(-1e300)
        scores, after = chain.scores - peak, _matrices(chain).roll(-1)
        messages = scores + self._reaching(
            scores, chain.transitions, after, chain.initial.mT, chain.offsets.diff(), maximize
        )
        last = messages[..., (chain.offsets[1:] - 1).to(device)]
        totals = last.amax(1) if maximize else log_sum_exp(last)
        return scores, messages, totals.index_add(1, _owners(chain), peak[:, 0])

    def log_likelihood(self, chain: Chain) -> Tensor:
        return self._forward(chain)[2]

    def filter(self, chain: Chain) -> tuple[Tensor, Tensor]:
        _, messages, totals = self._forward(chain)
        return totals, messages - log_sum_exp(messages).clamp_min(-1e300).unsqueeze(1)

    def smooth(self, chain: Chain, weight: Tensor | None) -> Smoothed:
        scores, forward, totals = self._forward(chain)
        backward = self._reaching(
            scores.flip(-1), chain.transitions.mT, _matrices(chain).flip(0),
            torch.zeros_like(chain.initial.mT), chain.offsets.diff().flip(0), False,
        ).flip(-1)  # fmt: skip
        each = (torch.ones_like(totals) if weight is None else weight)[:, _owners(chain)]
        pairs, onward = torch.zeros_like(chain.transitions), (scores + backward).mT
        for steps, which, matrices in _pairings(chain):
            terms = forward.mT[:, steps - 1, :, None] + matrices + onward[:, steps, None]
            shares = (
                normalize(terms.flatten(2).mT)[1].mT.view(terms.shape) * each[:, steps, None, None]
            )
            if pairs.shape[1] == 1:
                pairs = pairs + shares.sum(1, keepdim=True)
            else:
                pairs = pairs.index_add_(1, which, shares)
        states = normalize(forward + backward)[1] * each.unsqueeze(1)
        return Smoothed(totals, states.to(chain.scores.dtype), pairs)

    def viterbi(self, chain: Chain) -> tuple[Tensor, Tensor]:
        _, messages, totals = self._forward(chain, maximize=True)
        return totals, self.trace(chain._replace(scores=messages))

    def trace(self, chain: Chain) -> Tensor:
        messages = chain.scores.mT
        # Each step's best state for each state of the next; a last step's is the same for all.
        best = messages.argmax(-1, keepdim=True).expand_as(messages).clone()
        for steps, _, matrices in _pairings(chain):
            best[:, steps - 1] = (messages[:, steps - 1, :, None] + matrices).argmax(-2)
        for doubling in range((int(chain.offsets.diff().max()) - 1).bit_length()):
            reach = 1 << doubling
            best[:, :-reach] = best[:, :-reach].gather(-1, best[:, reach:])
        return best[..., 0]
