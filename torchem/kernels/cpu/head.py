"""A mixture of diagonal normals whose values differ for each row."""

import torch
from torch import Tensor

from ..threads import over_rows
from .cache import entry
from .gaussians import normal_terms
from .passes import Array
from .simd import WIDE_BYTES, lanes, load, pointer, store, wide_zero
from .tiles import softmax

__all__ = ["row_normals"]


@entry()
def _row_normals(
    start: int, stop: int, x: Array, values: Array, k: int, totals: Array, scratch: Array
) -> None:
    (d, stride), ones = x.shape, pointer(scratch)
    zero = wide_zero(ones)
    width = lanes(zero)
    normalizer, joint = ones + width, ones + 2 * width
    store(ones, zero + 1.0)
    for row in range(start, stop, width):
        logits, total = pointer(values) + row, pointer(totals) + row
        means, log_scales = logits + k * stride, logits + k * (1 + d) * stride
        for component in range(k):
            score = load(logits + component * stride, zero)
            for j in range(d):
                cell = (component * d + j) * stride
                deviation = load(pointer(x) + (j * stride + row), zero) - load(means + cell, zero)
                term, by_mean, by_scale = normal_terms(
                    deviation, load(log_scales + cell, zero), zero
                )
                score += term
                store(means + cell, by_mean)
                store(log_scales + cell, by_scale)
            store(joint + component * width, score)
        softmax(logits, stride, k, ones, normalizer)
        softmax(joint, width, k, ones, total)
        store(total, load(total, zero) - load(normalizer, zero))
        for component in range(k):
            share = load(joint + component * width, zero)
            store(logits + component * stride, share - load(logits + component * stride, zero))
            for cell in range(component * d * stride, (component + 1) * d * stride, stride):
                store(means + cell, load(means + cell, zero) * share)
                store(log_scales + cell, load(log_scales + cell, zero) * share)


def row_normals(
    x: Tensor, given: Tensor, slope: Tensor, intercept: Tensor
) -> tuple[Tensor, Tensor]:
    """The log-sums without their constant, and each one's gradient by the linear map's outputs."""
    (n, d), width = x.shape, WIDE_BYTES // x.element_size()
    k, stride = len(slope) // (2 * d + 1), (-(-n // width) | 1) * width  # odd, for the cache's sets
    columns, values, totals = (
        x.new_zeros(d, stride),
        x.new_empty(len(slope), stride),
        x.new_empty(stride),
    )
    columns[:, :n], values[:, n:] = x.T, 0.0
    torch.addmm(intercept.to(x).unsqueeze(1), slope.to(x), given.to(x).T, out=values[:, :n])
    arrays = columns.numpy(), values.numpy(), k, totals.numpy()
    over_rows(
        lambda a, b: _row_normals(a, b, *arrays, x.new_empty((k + 2) * width).numpy()),
        n,
        width,
        16 * values.numel(),
    )
    return totals[:n], values[:, :n]
