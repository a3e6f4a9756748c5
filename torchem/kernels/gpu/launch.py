"""Parameters in the kernels' layout, and tile sizes."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from ..scorers import Gaussians, Linear, Scorer
from .tiles import CENTRED, EXPANDED, FULL, LINEAR

__all__ = ["TILING", "Form", "Packed", "Tiling", "launch"]

# The square is expanded while every mean lies within this many of its own standard deviations of
# the common centre: a variance then loses under 1e-4.
_EXPANDABLE = 12.0


@dataclass
class Tiling:
    """The largest tile sizes. `scripts/gpu_check.py` sweeps them."""

    rows: int = 64
    components: int = 128
    features: int = 64
    warps: int = 8
    stages: int = 1


TILING = Tiling()


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 0, **constants: Any) -> None:
    with torch.cuda.device(arguments[0].device) if arguments[0].is_cuda else nullcontext():
        kernel[(programs,)](
            *arguments, **constants, num_warps=warps or TILING.warps, num_stages=TILING.stages
        )


def _tile(size: int, largest: int) -> int:
    return max(16, min(next_power_of_2(size), largest))


class Form(NamedTuple):
    """One way to score, and the arguments that follow `k` in a kernel."""

    code: int
    arguments: tuple[Any, ...]


class Packed:
    """Parameters as flat float32 tensors, `(M, K, ...)`. Nothing here reads from the device."""

    def __init__(self, scorer: Scorer, may_expand: bool = True) -> None:
        self.shape, self.full = scorer.offset.shape, isinstance(scorer, Gaussians) and scorer.full
        self.k, self.d = k, d = scorer[0].shape[-2:]
        self.models = m = self.shape[:-1].numel()
        self.mean = scorer[0].detach().reshape(m, k, d).float().contiguous()
        offset = scorer.offset.detach().reshape(m, k)
        self.linear = isinstance(scorer, Linear)
        whitener = torch.ones_like(self.mean) if self.linear else scorer[1].detach().float()
        whitener = (
            whitener.reshape(m, -1, d, d)
            if self.full
            else whitener.reshape(m, -1, d).expand(m, k, d)
        )
        self.whitener, self.shared = whitener.contiguous(), k // whitener.shape[1]
        features = _tile(d, TILING.features)
        # The accumulators of components times features must fit the registers.
        components = 1 if self.full else _tile(k, min(TILING.components, 4096 // features))
        self.row_tiles = {"BN": TILING.rows, "BD": features}
        self.tiles = {**self.row_tiles, "BK": components}
        code = (LINEAR if self.linear else FULL if self.full else CENTRED).value
        self.form = offset.new_full((), code, dtype=torch.int32)
        self.centre = self.scale = self.mean[:, 0]
        layouts = [(code, self.mean, self.whitener, offset)]
        if self.linear:  # the coefficients lie in the mean's place
            self.mean = torch.zeros_like(self.mean)
            self.centre, self.scale = self.mean[:, 0], self.whitener[:, 0]
        elif may_expand and not self.full:
            layouts.append(self._expand(offset))
        self.forms = [
            Form(
                code,
                (self.form, a, b, self.shared, c.float().contiguous(), self.centre, self.scale),
            )
            for code, a, b, c in layouts
        ]

    def _expand(self, offset: Tensor) -> tuple[int, Tensor, Tensor, Tensor]:
        self.centre, self.scale = self.mean.mean(1), self.whitener.amax(1).clamp_min(1e-30)
        distance = (self.mean.double() - self.centre[:, None]) * self.whitener
        ratio = self.whitener.double() / self.scale[:, None]
        self.form = self.form.masked_fill(distance.abs().amax() <= _EXPANDABLE, EXPANDED.value)
        constant = offset - 0.5 * (distance * distance).sum(-1)
        return EXPANDED.value, (distance * ratio).float(), (-0.5 * ratio * ratio).float(), constant
