"""How many rows the torch path takes at a time."""

import functools

import torch
from torch import Tensor

__all__ = ["chunk_size"]

# Numbers in one float64 temporary. About five such are alive at once.
_HOST_BUDGET = 1 << 17
_DEVICE_BUDGET = 1 << 24
# Fewer rows would spend the time on reading the parameters.
_FEWEST_ROWS = 128


@functools.cache
def _budget(device: torch.device) -> int:
    """Asked once, so that later passes round alike and do not query the driver."""
    if device.type != "cuda":
        return _HOST_BUDGET
    free, _ = torch.cuda.mem_get_info(device)
    return min(_DEVICE_BUDGET, 1 << max(free // 128, 1).bit_length() - 1)


def chunk_size(x: Tensor, width: int) -> int:
    """The rows in a chunk whose temporaries hold `width` numbers a row. 0 needs no chunks."""
    if len(x) * width <= _HOST_BUDGET:
        return max(len(x), 1)
    return max(_FEWEST_ROWS, _budget(x.device) // width)
