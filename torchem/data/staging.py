"""Host data on its way to a CUDA device."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from .batches import Batch

__all__ = ["staged"]

# Pieces that may be on the device or on their way, ahead of the one being computed on.
_AHEAD = 2


def staged(pieces: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copy through pinned buffers on another stream, while the last piece is still computed on."""
    if device.type != "cuda":
        yield from pieces
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    finished: deque[Any] = deque()

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            return tensor
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        with torch.cuda.stream(copying):
            moved = pinned.copy_(tensor).to(device, non_blocking=True)
        moved.record_stream(computing)
        return moved

    for piece in pieces:
        if len(finished) > _AHEAD:
            finished.popleft().synchronize()
        moved = piece.map(move)
        computing.wait_stream(copying)
        yield moved
        finished.append(computing.record_event())
