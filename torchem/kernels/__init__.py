"""Kernels replace tensor functions, never models or M-steps."""

from . import chains, plain
from .chunks import chunk_size
from .dispatch import Plan, select
from .fused import Fused, FusedLinear
from .products import times_rows
from .scorers import Gaussians, Linear

__all__ = [
    "Fused",
    "FusedLinear",
    "Gaussians",
    "Linear",
    "Plan",
    "chains",
    "chunk_size",
    "plain",
    "select",
    "times_rows",
]
