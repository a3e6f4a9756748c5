"""From data as users hold it to checked blocks of rows."""

from .arrays import as_array, as_tensor, to_tensor
from .batches import Batch, Fields, unpack
from .checks import check_fields
from .dataset import Dataset
from .rows import Data, Rows, Tally, spaced_positions
from .sequences import Layout, is_listed, sequences_of
from .source import Source
from .spread import SPREAD_ROWS, column_spread

__all__ = [
    "SPREAD_ROWS",
    "Batch",
    "Data",
    "Dataset",
    "Fields",
    "Layout",
    "Rows",
    "Source",
    "Tally",
    "as_array",
    "as_tensor",
    "check_fields",
    "column_spread",
    "is_listed",
    "sequences_of",
    "spaced_positions",
    "to_tensor",
    "unpack",
]
