"""The passes that give a result for each row."""

import torch
from torch import Tensor

from ..scorers import Scorer
from ..threads import over_rows
from . import passes
from .layout import Layout, buffer, flat
from .simd import WIDE_BYTES

__all__ = ["log_sum", "nearest", "normalize", "posterior", "scores"]


def _infer(x: Tensor, scorer: Scorer, wanted: int, *shape: int) -> tuple[Tensor, Tensor]:
    layout, out = Layout.of(x, scorer), x.new_empty(shape)
    labels = x.new_empty(shape if wanted == passes.NEAREST else 0, dtype=torch.int64)
    outputs = flat(out, x.dtype), flat(labels, torch.int64)
    scratch_size = (4 * (layout.d + passes.GAP) + layout.k + 2) * layout.width

    def task(start: int, stop: int) -> None:
        passes.infer(start, stop, *layout, wanted, *outputs, buffer(scratch_size, x.dtype))

    over_rows(task, layout.n, layout.width, layout.work)
    return out, labels


def scores(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, scorer, passes.SCORES, *scorer.offset.shape, len(x))[0]


def log_sum(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, scorer, passes.LOG_SUM, *scorer.offset.shape[:-1], len(x))[0]


def posterior(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, scorer, passes.POSTERIOR, len(x), *scorer.offset.shape)[0].movedim(0, -1)


def nearest(x: Tensor, scorer: Scorer) -> tuple[Tensor, Tensor]:
    return _infer(x, scorer, passes.NEAREST, *scorer.offset.shape[:-1], len(x))


def normalize(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The log-sums and the softmax of `(*batch, K, n)`; NaN for a column of -inf."""
    (*batch, k, n), dtype = scores.shape, scores.dtype
    results = scores.new_empty(*batch, n), scores.new_empty(scores.shape)
    width = WIDE_BYTES // dtype.itemsize
    arrays = flat(scores, dtype).reshape(-1, k, n), *(flat(result, dtype) for result in results)
    over_rows(
        lambda start, stop: passes.normalize(start, stop, *arrays, buffer((k + 2) * width, dtype)),
        n,
        width,
        32 * scores.numel(),
    )
    return results
