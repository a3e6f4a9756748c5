"""The Gaussian mixture's and the chain's kernels as operators, which `torch.compile` keeps whole.

Eager calls go around them, because an operator's first call imports the compiler.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from . import chains
from .dispatch import Plan
from .fused import fisher_gradients, result_of
from .scorers import Gaussians

__all__ = ["chain", "log_sum"]


@torch.library.custom_op("torchem::log_sum", mutates_args=())
def log_sum(backend: str, x: Tensor, mean: Tensor, whitener: Tensor, offset: Tensor) -> Tensor:
    module = importlib.import_module(f".{backend}", __package__)
    return result_of(module, "log_sum", x, Gaussians(mean, whitener, offset))[0].double()


@log_sum.register_fake
def _(backend: str, x: Tensor, mean: Tensor, whitener: Tensor, offset: Tensor) -> Tensor:
    return offset.new_empty(*offset.shape[:-1], x.shape[0])


@torch.library.custom_op(
    "torchem::log_sum_backward",
    mutates_args=(),
    schema="(str backend, Tensor[] inputs, Tensor upstream, bool by_x) -> Tensor[]",
)
def _gradients(backend: str, inputs: list[Tensor], upstream: Tensor, by_x: bool) -> list[Tensor]:
    module, (x, *parameters) = importlib.import_module(f".{backend}", __package__), inputs
    found = fisher_gradients(module, x, Gaussians(*parameters), by_x, weight=upstream)
    if x.is_cpu and x.dtype != torch.float64 and found[-1].isnan().any():  # type: ignore[union-attr]
        found = fisher_gradients(module, x.double(), Gaussians(*parameters), by_x, weight=upstream)
    return [
        torch.zeros_like(t) if part is None else torch.empty_like(t).copy_(part)
        for t, part in zip(inputs, found)
    ]


@_gradients.register_fake
def _(backend: str, inputs: list[Tensor], upstream: Tensor, by_x: bool) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.backend, ctx.by_x = inputs[0], inputs[1].requires_grad
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    return None, *_gradients(ctx.backend, list(ctx.saved_tensors), upstream, ctx.by_x)


log_sum.register_autograd(_backward, setup_context=_save)


def _padded_chain(
    initial: Tensor, transition: Tensor, scores: Tensor, lengths: Tensor
) -> tuple[chains.Chain, Tensor]:
    """With which steps are real."""
    lengths = lengths.cpu()
    if len(bad := ((lengths < 1) | (lengths > scores.shape[1])).nonzero()):
        raise ValueError(
            f"Sequence {int(bad[0])} has length {int(lengths[bad[0]])}, not 1 to {scores.shape[1]}."
        )
    real = (torch.arange(scores.shape[1], device="cpu") < lengths[:, None]).to(scores.device)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return chains.Chain(scores[real].T[None], initial[None], transition[None, None], offsets), real


@torch.library.custom_op("torchem::chain", mutates_args=())
def chain(
    initial: Tensor, transition: Tensor, scores: Tensor, lengths: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Each padded sequence's log-likelihood, and its gradients by `scores` and `transition`."""
    own, real = _padded_chain(initial, transition, scores, lengths)
    each = own.transitions.expand(-1, len(lengths), -1, -1)
    total, states, pairs = chains.smooth(
        own._replace(transitions=each, varies=chains.BY_SEQUENCE), Plan(backend)
    )
    return (
        total[0].clone(),
        torch.zeros_like(scores).index_put_((real,), states[0].T),
        pairs[0].contiguous(),
    )


@chain.register_fake
def _(
    initial: Tensor, transition: Tensor, scores: Tensor, lengths: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    b = scores.shape[0]
    return (
        initial.new_empty(b),
        torch.empty_like(scores),
        transition.new_empty(b, *transition.shape),
    )


def _chain_backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Any, ...]:
    states, pairs = (part * upstream[:, None, None] for part in ctx.saved_tensors)
    return states[:, 0], pairs.sum(0), states.to(ctx.saved_tensors[0].dtype), None, None


chain.register_autograd(
    _chain_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output[1:])
)
