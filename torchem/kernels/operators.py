"""A Gaussian mixture's kernel as a custom operator, which `torch.compile` keeps in its graphs.

Eager calls go around it, because an operator's first call imports the compiler.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from .fused import fisher_gradients, result_of
from .scorers import Gaussians

__all__ = ["log_sum"]


@torch.library.custom_op("torchem::log_sum", mutates_args=())
def log_sum(backend: str, x: Tensor, mean: Tensor, whitener: Tensor, offset: Tensor) -> Tensor:
    module = importlib.import_module(f".{backend}", __package__)
    return result_of(module, "log_sum", x, Gaussians(mean, whitener, offset))[0].double()


@log_sum.register_fake
def _(backend: str, x: Tensor, mean: Tensor, whitener: Tensor, offset: Tensor) -> Tensor:
    return offset.new_empty(*offset.shape[:-1], x.shape[0])


@torch.library.custom_op("torchem::log_sum_backward", mutates_args=())
def _gradients(backend: str, inputs: list[Tensor], upstream: Tensor, by_x: bool) -> list[Tensor]:
    module, (x, *parameters) = importlib.import_module(f".{backend}", __package__), inputs
    found = fisher_gradients(module, x, Gaussians(*parameters), upstream, by_x)
    if x.is_cpu and x.dtype != torch.float64 and found[-1].isnan().any():  # type: ignore[union-attr]
        found = fisher_gradients(module, x.double(), Gaussians(*parameters), upstream, by_x)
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
