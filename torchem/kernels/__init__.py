"""Kernels replace tensor functions, never models or M-steps."""

from . import chains, operators, plain
from .chunks import FEWEST_ROWS, KERNEL_CHUNKS, chunk_size
from .counts import largest_count, row_sums
from .dispatch import Plan, select, select_host, select_operator, select_sampler
from .entries import ENTRY_CHUNKS, entry_scores, serves_entries
from .fused import Fused, FusedLinear
from .gamma import digamma, log_gamma
from .heads import head_scores
from .products import sum_rows, times_rows
from .scorers import Gaussians, Gumbels, Laplaces, Linear, Students, Table, Tempered
from .summed import FusedSum
from .terms import OfAngles, OfFractions, OfLogs, OfLogSquares, OfMonomials, OfShares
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
    "OfAngles",
    "OfFractions",
    "OfLogSquares",
    "OfLogs",
    "OfMonomials",
    "OfShares",
    "Plan",
    "Students",
    "Table",
    "Tempered",
    "chains",
    "chunk_size",
    "digamma",
    "entry_scores",
    "head_scores",
    "largest_count",
    "log_gamma",
    "operators",
    "over_rows",
    "plain",
    "row_sums",
    "select",
    "select_host",
    "select_operator",
    "select_sampler",
    "serves_entries",
    "sum_rows",
    "times_rows",
]
