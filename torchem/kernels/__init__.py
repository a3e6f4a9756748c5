"""Kernels replace tensor functions, never models or M-steps."""

from . import chains, operators, plain
from .chunks import chunk_size
from .dispatch import Plan, is_traced, select, select_operator
from .fused import Fused, FusedLinear
from .heads import head_scores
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
    "head_scores",
    "is_traced",
    "operators",
    "plain",
    "select",
    "select_operator",
    "times_rows",
]
