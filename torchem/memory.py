"""Refuse a model that cannot fit, before the system kills the process for it."""

import os
from typing import Any

import torch

__all__ = ["OUT_OF_MEMORY", "leaves_of", "require_memory"]

_REMEDY = "Use fewer components or features, or a smaller covariance_type such as 'diag'."
OUT_OF_MEMORY = (
    "The device ran out of memory during the fit. Leave the data on the host and pass a model "
    f"with device='cuda', which streams it, or free other tensors. {_REMEDY}"
)


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    # Windows refuses an allocation that it cannot back, and has no sysconf.
    return (
        torch.inf if os.name == "nt" else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    )


def leaves_of(value: Any) -> list[Any]:
    """What nested lists, tuples and dicts hold."""
    if not isinstance(value, list | tuple | dict):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    return [leaf for part in parts for leaf in leaves_of(part)]


def require_memory(n_bytes: int, device: torch.device) -> None:
    if n_bytes > 1 << 28 and n_bytes > (capacity := _capacity(device)):
        raise MemoryError(
            f"This model needs about {n_bytes / 1e9:,.1f} GB, and {device} has "
            f"{capacity / 1e9:,.1f} GB. {_REMEDY}"
        )
