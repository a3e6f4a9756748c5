"""Inference on plain tensors, for scores that come from your own network."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .data import sequences_of
from .families.covariance import STRUCTURES
from .kernels import Plan, chains, operators
from .numerics import normalize
from .statistics import Moments

__all__ = [
    "Decoding",
    "Gaussians",
    "Posterior",
    "e_step",
    "forward_backward",
    "log_likelihood",
    "m_step",
    "viterbi",
]


class Posterior(NamedTuple):
    """The log-likelihood; each state's probability; the expected uses of each transition.

    The last two have the shapes of the scores and of `log_transition`, with 0 in the padding.
    """

    log_likelihood: Tensor
    states: Tensor
    transitions: Tensor


class Decoding(NamedTuple):
    """The best path's total score, and its states, with -1 in the padding."""

    log_probability: Tensor
    path: Tensor


def _chain(
    log_initial: Tensor, log_transition: Tensor, scores: Tensor, lengths: Any
) -> tuple[chains.Chain, Any]:
    if scores.ndim not in (2, 3):
        raise ValueError(f"scores must be (T, K) or (B, T, K), not {tuple(scores.shape)}.")
    (*rows, t, k), device = scores.shape, scores.device
    batch, layout = sequences_of(k, 0, scores, lengths=lengths)
    offsets = torch.nn.functional.pad(layout.lengths.cumsum(0), (1, 0))
    count, steps = len(layout.lengths), (t - 1, k, k)
    if log_initial.shape not in ((k,), (count, k)):
        raise ValueError(
            f"log_initial must be ({k},) or {(count, k)}, not {tuple(log_initial.shape)}."
        )
    if log_transition.shape == (k, k):
        transitions, varies = log_transition[None], chains.FIXED
    elif rows and log_transition.shape == (count, 1, k, k):
        transitions, varies = log_transition[:, 0], chains.BY_SEQUENCE
    elif log_transition.shape in (steps, (*rows, *steps), (1, *steps)):
        into = torch.nn.functional.pad(log_transition, (0, 0, 0, 0, 1, 0)).expand(*rows, t, k, k)
        transitions, varies = layout.flatten(into), chains.BY_STEP
    else:
        raise ValueError(
            f"log_transition has shape {tuple(log_transition.shape)}. It must be (K, K), "
            f"(T - 1, K, K), (B, T - 1, K, K) or (B, 1, K, K), for scores {tuple(scores.shape)}."
        )
    flat = batch.x.to(torch.promote_types(scores.dtype, torch.float32))
    initial = log_initial.to(device, torch.float64).expand(1, count, k)
    transitions = transitions.to(device, torch.float64)[None]
    return chains.Chain(flat.T[None], initial, transitions, offsets, varies), layout


def log_likelihood(
    log_initial: Tensor,
    log_transition: Tensor,
    scores: Tensor,
    lengths: Any = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """The log of the sum over all paths, for each sequence. Its gradient is the posterior.

    No argument need be normalised, so this is also a linear-chain CRF's log-partition.

    Args:
        log_initial: `(K,)` or `(B, K)`.
        log_transition: from row to column: `(K, K)`; `(B, 1, K, K)` for each sequence; or
            `(T - 1, K, K)` or `(B, T - 1, K, K)` between each step and the next.
        scores: each state's log-density at each step, `(T, K)` or padded `(B, T, K)`.
        lengths: `(B,)`. The padding is never read.

    >>> half = torch.full((2, 2), 0.5).log()
    >>> log_likelihood(half[0], half, half).exp()
    tensor(0.2500)
    """
    padded = scores.ndim == 3 or lengths is None
    if torch.compiler.is_compiling() and log_transition.ndim == 2 and padded:
        batch = scores.to(torch.promote_types(scores.dtype, torch.float32)).reshape(
            -1, *scores.shape[-2:]
        )
        b, t, k = batch.shape
        lengths = torch.full((b,), t, device="cpu") if lengths is None else torch.as_tensor(lengths)
        totals = operators.chain(
            log_initial.double().expand(b, k), log_transition.double(), batch, lengths, backend
        )[0]
        return totals.reshape(scores.shape[:-2]).to(batch.dtype)
    chain, layout = _chain(log_initial, log_transition, scores, lengths)
    return layout.per_sequence(chains.log_likelihood(chain, Plan(backend))[0]).to(
        chain.scores.dtype
    )


def forward_backward(
    log_initial: Tensor,
    log_transition: Tensor,
    scores: Tensor,
    lengths: Any = None,
    *,
    backend: str = "auto",
) -> Posterior:
    """`log_likelihood` and its gradients, all differentiable. A sequence of -inf has zeros."""
    chain, layout = _chain(log_initial, log_transition, scores, lengths)
    total, states, pairs = (
        part[0].to(chain.scores.dtype) for part in chains.smooth(chain, Plan(backend))
    )
    if chain.varies == chains.BY_STEP:
        pairs = layout.restore(pairs)[..., 1:, :, :].sum_to_size(log_transition.shape)
    return Posterior(
        layout.per_sequence(total), layout.restore(states.T), pairs.reshape(log_transition.shape)
    )


def viterbi(
    log_initial: Tensor,
    log_transition: Tensor,
    scores: Tensor,
    lengths: Any = None,
    *,
    backend: str = "auto",
) -> Decoding:
    """The best path, for the arguments of `log_likelihood`. Its score is differentiable."""
    chain, layout = _chain(log_initial, log_transition, scores, lengths)
    total, (path,) = chains.viterbi(chain, Plan(backend))
    if torch.is_grad_enabled() and any(part.requires_grad for part in chain[:3]):
        total = chains.path_scores(chain, path[None]).where(total.isfinite(), total)
    return Decoding(layout.per_sequence(total[0]).to(chain.scores.dtype), layout.restore(path))


class Gaussians(NamedTuple):
    """A mixture's values in `GaussianMixture`'s shapes, after any batch axes."""

    weights: Tensor
    means: Tensor
    covariances: Tensor


def _structure(covariance_type: str) -> Any:
    if covariance_type not in STRUCTURES:
        raise ValueError(
            f"covariance_type must be one of {list(STRUCTURES)}, not {covariance_type!r}."
        )
    return STRUCTURES[covariance_type]


def e_step(x: Tensor, values: Gaussians, covariance_type: str = "full") -> tuple[Tensor, Tensor]:
    """The log-probabilities `(..., n)` and the posterior `(..., n, K)` of rows `(..., n, D)`."""
    structure, (weights, means, covariances) = (
        _structure(covariance_type),
        (v.double() for v in values),
    )
    covariances = covariances if structure.ndim else covariances.unsqueeze(-1)
    if covariance_type.startswith("tied"):
        covariances = covariances.unsqueeze(-2 - structure.full)
    z = x.double().mT.unsqueeze(-3) - means.unsqueeze(-1)
    if structure.full:
        factor = torch.linalg.cholesky_ex(covariances).L
        z, scales = (
            torch.linalg.solve_triangular(factor, z, upper=False),
            factor.diagonal(dim1=-2, dim2=-1),
        )
    else:
        scales = covariances.sqrt()
        z = z / scales.unsqueeze(-1)
    offset = weights.clamp_min(1e-300).log() - x.shape[-1] * (
        scales.log().mean(-1) + math.log(2 * math.pi) / 2
    )
    log_probs, posterior = normalize(offset.unsqueeze(-1) - z.square().sum(-2) / 2)
    return log_probs.to(x.dtype), posterior.mT.to(x.dtype)


def m_step(
    x: Tensor, posterior: Tensor, covariance_type: str = "full", *, pseudo_count: float = 1e-3
) -> Gaussians:
    """The values that maximise Q for rows `(..., n, D)`, differentiable in both arguments.

    Each component also gets `pseudo_count` rows with the pooled variances, which keeps an empty
    one, and its gradients, finite. With `e_step`, it unrolls EM.

    >>> x, posterior = torch.tensor([[0.0], [2.0], [9.0]]), torch.eye(2)[[0, 0, 1]]
    >>> m_step(x, posterior, pseudo_count=0).means
    tensor([[1.],
            [9.]])
    """
    structure, rows, shares = _structure(covariance_type), x.double(), posterior.double().mT
    counts = shares.sum(-1, keepdim=True)
    total, overall = counts.sum(-2, keepdim=True), rows.mean(-2, keepdim=True)
    # The pull to the overall mean is far weaker, since that may lie many deviations away.
    means = overall + shares @ (rows - overall) / (counts + pseudo_count**3)
    moments = Moments.of(rows.mT.unsqueeze(-3) - means.unsqueeze(-1), shares, means, structure.full)
    pooled = moments.squares.sum(-2, keepdim=True) / total
    cushion = pseudo_count * (pooled + 1e-12 * rows.var(-2, correction=0, keepdim=True) + 1e-30)
    scatter, sizes = (
        moments.second + (cushion.diag_embed() if structure.full else cushion),
        counts + pseudo_count,
    )
    if covariance_type.startswith("tied"):
        scatter, sizes = scatter.sum(-2 - structure.full), sizes.sum(-2)
    covariances = scatter / (sizes.unsqueeze(-1) if structure.full else sizes)
    covariances = covariances if structure.ndim else covariances.mean(-1)
    return Gaussians(
        *(value.to(x.dtype) for value in ((counts / total)[..., 0], means, covariances))
    )
