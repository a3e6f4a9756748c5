"""Kernels replace tensor functions, never models or M-steps."""

from . import chains, operators, plain
from .chunks import FEWEST_ROWS, KERNEL_CHUNKS, chunk_size
from .dispatch import Plan, select, select_host, select_operator, select_sampler
from .entries import ENTRY_CHUNKS, entry_scores, serves_entries
from .fused import Fused, FusedLinear
from .gamma import log_gamma
from .heads import head_scores
from .products import times_rows
from .scorers import Gaussians, Gumbels, Laplaces, Linear, Students, Table, Tempered
from .summed import FusedSum
from .threads import over_rows

__all__ = [
    "ENTRY_CHUNKS",
    "FEWEST_ROWS",
    "KERNEL_CHUNKS",
    "Fused",
    "FusedLinear",
    "FusedSum",
    "Gaussians",
    "Gumbels",
    "Laplaces",
    "Linear",
    "Plan",
    "Students",
    "Table",
    "Tempered",
    "chains",
    "chunk_size",
    "entry_scores",
    "head_scores",
    "log_gamma",
    "operators",
    "over_rows",
    "plain",
    "select",
    "select_host",
    "select_operator",
    "select_sampler",
    "serves_entries",
    "times_rows",
]
