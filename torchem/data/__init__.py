"""From data as users hold it to checked blocks of rows."""

from .arrays import as_array, as_tensor, to_tensor
from .batches import Batch, Fields, unpack
from .checks import check_fields
from .dataset import Dataset
from .rows import Data, Rows, spaced_positions
from .source import Source
from .spread import SPREAD_ROWS, column_spread

__all__ = [
    "SPREAD_ROWS",
    "Batch",
    "Data",
    "Dataset",
    "Fields",
    "Rows",
    "Source",
    "as_array",
    "as_tensor",
    "check_fields",
    "column_spread",
    "spaced_positions",
    "to_tensor",
    "unpack",
]
