"""Random values. On the host, NumPy or a kernel draws many of them, on all of torch's threads."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .kernels import over_rows, select_sampler
from .numerics import all_finite

__all__ = [
    "binomial_draws",
    "draw",
    "draw_like",
    "log_gamma_draws",
    "poisson_draws",
    "rows_at",
    "steps_of",
    "table_draws",
]

_MANY = 1 << 14
# Each block has a generator of its own, so the values do not depend on the number of threads.
_BLOCK = 1 << 13
_NUMPY = {"normal": "standard_normal", "uniform": "random", "exponential": "standard_exponential"}


def _in_blocks(
    method: str, out: Tensor, generator: torch.Generator | None, *shapes: Tensor
) -> Tensor:
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    values, *arguments = (tensor.reshape(-1).numpy() for tensor in (out, *shapes))

    def fill(start: int, stop: int) -> None:
        for first in range(start, stop, _BLOCK):
            random, part = np.random.SFC64((seed, first)), slice(first, first + _BLOCK)
            sample = partial(
                getattr(np.random.Generator(random), method), *(a[part] for a in arguments)
            )
            if method in ("poisson", "binomial"):  # they take no `out`
                values[part] = sample()
            else:
                sample(dtype=values.dtype, out=values[part])

    over_rows(fill, len(values), _BLOCK, 64 * len(values))
    return out


def draw(
    kind: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator | None,
) -> Tensor:
    """`kind` is "normal", "uniform" or "exponential"."""
    out = torch.empty(shape, dtype=dtype, device=device)
    if sampler := select_sampler(out):
        return sampler.fill(kind, out, generator)
    # torch vectorises only these.
    vectorised = kind == "normal" and dtype == torch.float32
    if out.is_cpu and math.prod(shape) >= _MANY and not vectorised:
        return _in_blocks(_NUMPY[kind], out, generator)
    return getattr(out, f"{kind}_")(generator=generator)


def draw_like(kind: str, like: Tensor, generator: torch.Generator | None) -> Tensor:
    return draw(kind, like.shape, like.dtype, like.device, generator)


def rows_at(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, to be read only: a single row is not copied."""
    if table.shape[0] == 1:
        return table.expand(index.shape[0], *table.shape[1:])
    return table.index_select(0, index)


def steps_of(probs: Tensor) -> Tensor:
    """Distribution functions on the last axis, which end at exactly 1."""
    steps = probs.cumsum(-1)
    return steps / steps[..., -1:]


def table_draws(steps: Tensor, index: Tensor, generator: torch.Generator | None) -> Tensor:
    """Whole numbers `(n, D)` that follow `steps[index]`, where `steps` is `(M, D, C)`."""
    (m, d, c), n = steps.shape, index.shape[0]
    if c == 1:
        return index.new_zeros(n, d)
    uniform = draw("uniform", (n, d), steps.dtype, index.device, generator)
    if sampler := select_sampler(uniform):
        return sampler.count_below(steps, index, uniform)
    if m * d == 1:
        return torch.searchsorted(steps.view(-1), uniform, right=True)
    if n * d * c <= _MANY:
        return torch.searchsorted(steps[index], uniform.unsqueeze(-1), right=True).squeeze(-1)
    # One sorted sequence of every line's steps: unlike multinomial, any size works.
    lines = torch.arange(m * d, device=index.device).view(m, d)
    steps, line = (steps + 2 * lines.unsqueeze(-1)).flatten(), lines[index]
    target = torch.minimum(uniform + 2 * line, (2 * line + 1).double().nextafter(uniform * 0))
    return torch.searchsorted(steps, target, right=True) - line * c


def log_gamma_draws(shape: Tensor, generator: torch.Generator | None) -> Tensor:
    """The logs of standard gamma draws, which do not underflow at tiny shapes."""
    waits = draw_like("exponential", shape, generator)
    if shape.is_cpu and shape.numel() >= _MANY:
        boosted = _in_blocks("standard_gamma", torch.empty_like(waits), generator, shape + 1)
    else:
        boosted = torch._standard_gamma(shape + 1, generator)
    return boosted.log_().addcdiv_(waits, shape, value=-1)


def poisson_draws(rate: Tensor, generator: torch.Generator | None) -> Tensor:
    """NumPy refuses the largest rates."""
    if rate.is_cpu and rate.numel() >= _MANY and rate.max() < 1e18:
        return _in_blocks("poisson", rate.new_empty(rate.shape), generator, rate)
    return torch.poisson(rate, generator)


def binomial_draws(trials: Tensor, p: Tensor, generator: torch.Generator | None) -> Tensor:
    if p.is_cpu and p.numel() >= _MANY and all_finite(p):
        return _in_blocks("binomial", p.new_empty(p.shape), generator, trials.long(), p)
    return torch.binomial(trials, p, generator)
