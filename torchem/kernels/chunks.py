"""How many rows the torch path takes at a time."""

import functools

import torch
from torch import Tensor

__all__ = ["FEWEST_ROWS", "KERNEL_CHUNKS", "chunk_size"]

# Numbers in one float64 temporary. About five such are alive at once.
_HOST_BUDGET = 1 << 17
_DEVICE_BUDGET = 1 << 24
# Fewer rows would spend the time on reading the parameters.
FEWEST_ROWS = 128
# A kernel takes this many times more terms at once than the torch path.
KERNEL_CHUNKS = 64


@functools.cache
def _budget(device: torch.device) -> int:
    """Asked once, so that later passes round alike and do not query the driver."""
    if device.type != "cuda":
        return _HOST_BUDGET
    free, _ = torch.cuda.mem_get_info(device)
    return min(_DEVICE_BUDGET, 1 << max(free // 128, 1).bit_length() - 1)


def chunk_size(x: Tensor, width: float) -> int:
    """The rows in a chunk whose temporaries hold `width` numbers a row. 0 needs no chunks."""
    # A second chunk's fixed cost would outweigh what it saves.
    if (n := x.shape[0]) * width <= 2 * _HOST_BUDGET:
        return max(n, 1)
    return max(FEWEST_ROWS, int(_budget(x.device) / width))
