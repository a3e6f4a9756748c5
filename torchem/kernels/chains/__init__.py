"""Differentiable inference on Markov chains, behind one choice of backend."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ...numerics import is_traced
from ..dispatch import Plan, choose
from .chain import BY_SEQUENCE, BY_STEP, FIXED, Chain, Smoothed
from .scan import Scan, path_scores, torch_sweep

__all__ = [
    "BY_SEQUENCE",
    "BY_STEP",
    "FIXED",
    "Chain",
    "Smoothed",
    "filter",
    "log_likelihood",
    "path_scores",
    "sample_paths",
    "smooth",
    "viterbi",
]

_TORCH = Scan(torch_sweep)


def _backend(chain: Chain, plan: Plan) -> Any:
    """Even short sequences take a kernel on the host, since torch would loop over their steps."""
    name = choose(chain.scores, plan, worthwhile=True)
    if name == "triton":
        return Scan(importlib.import_module(".gpu", __package__).triton_sweep)
    return importlib.import_module(".cpu", __package__) if name else _TORCH


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


class _Inference(torch.autograd.Function):
    """A call whose first result is the log-likelihood, and so has the posterior as its gradient."""

    @staticmethod
    def forward(ctx: Any, backend: Any, name: str, others: Any, *chain: Any) -> tuple[Tensor, ...]:
        ctx.backend, ctx.name, ctx.others, ctx.layout = backend, name, others, chain[3:]
        ctx.save_for_backward(*chain[:3])
        ctx.set_materialize_grads(False)
        return _as_tuple(getattr(backend, name)(Chain(*chain), *others))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        chain, twice = Chain(*ctx.saved_tensors, *ctx.layout), torch.is_grad_enabled()
        if all(part is None for part in upstream):
            return (None,) * 8
        if all(part is None for part in upstream[1:]):
            _, states, pairs = (_TORCH if twice else ctx.backend).smooth(chain, upstream[0])
            first = states[..., chain.offsets[:-1].to(states.device)].mT
            return None, None, None, states, first, pairs, None, None
        with torch.enable_grad():
            inputs = [
                t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in chain[:3]
            ]
            results = getattr(_TORCH, ctx.name)(Chain._make([*inputs, *ctx.layout]), *ctx.others)
        outputs, weights = zip(
            *(
                (r, u.to(r.dtype))
                for r, u in zip(results, upstream)
                if u is not None and r.requires_grad
            )
        )
        gradients = torch.autograd.grad(
            outputs, inputs, weights, create_graph=twice, allow_unused=True
        )
        return None, None, None, *gradients, None, None


def _call(name: str, chain: Chain, plan: Plan, *others: Any) -> tuple[Tensor, ...]:
    backend = _backend(chain, plan)
    if is_traced() or not (torch.is_grad_enabled() and any(t.requires_grad for t in chain[:3])):
        return _as_tuple(getattr(backend, name)(chain, *others))
    return _Inference.apply(backend, name, others, *chain)


def log_likelihood(chain: Chain, plan: Plan) -> Tensor:
    """`(M, S)`, in float64."""
    return _call("log_likelihood", chain, plan)[0]


def filter(chain: Chain, plan: Plan) -> tuple[Tensor, ...]:
    """The log-likelihoods, and each state's log-probability given the steps so far."""
    return _call("filter", chain, plan)


def smooth(chain: Chain, plan: Plan, weight: Tensor | None = None) -> Smoothed:
    """The counts are all 0 for a sequence of probability 0. `weight`, `(M, S)`, is a constant."""
    return Smoothed(*_call("smooth", chain, plan, weight))


@torch.no_grad()
def viterbi(chain: Chain, plan: Plan) -> tuple[Tensor, Tensor]:
    """The best paths' log-probabilities `(M, S)`, and the paths `(M, n)`."""
    return _backend(chain, plan).viterbi(chain)


@torch.no_grad()
def sample_paths(chain: Chain, plan: Plan, count: int, generator: Any) -> tuple[Tensor, Tensor]:
    """The log-likelihoods, and paths `(count, M, n)` from the posterior, by the Gumbel maximum."""
    backend, (m, k, n) = _backend(chain, plan), chain.scores.shape
    totals, logs = backend.filter(chain)
    paths, most = (
        [logs.new_empty(0, n, dtype=torch.long)],
        max(1, (1 << 22) // (m * (k * n + chain.transitions[0].numel()))),
    )
    for done in range(0, count, most):
        size = min(most, count - done)
        uniform = torch.rand(
            size, m, k, n, generator=generator, dtype=torch.float64, device=logs.device
        )
        noisy = (logs - uniform.log_().neg_().log_()).flatten(0, 1)
        transitions = chain.transitions.repeat(size, 1, 1, 1)
        paths.append(backend.trace(chain._replace(scores=noisy, transitions=transitions)))
    return totals, torch.cat(paths).view(count, m, n)
