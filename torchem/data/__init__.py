"""From data as users hold it to checked blocks of rows."""

from .arrays import as_array, as_rows, as_tensor, as_weights, to_tensor
from .batches import Fields, unpack
from .dataset import Dataset, Source
from .rows import Data, Rows
from .spread import column_spread

__all__ = [
    "Data",
    "Dataset",
    "Fields",
    "Rows",
    "Source",
    "as_array",
    "as_rows",
    "as_tensor",
    "as_weights",
    "column_spread",
    "to_tensor",
    "unpack",
]
