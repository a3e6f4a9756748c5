"""From data as users hold it to checked blocks of rows."""

from .arrays import as_array, as_tensor, to_tensor
from .batches import FIELD_NAMES, Batch, Fields, batches_of, matched, named_fields, unpack
from .checks import check_fields
from .dataset import Dataset
from .names import NAMES_KEY, Names, by_name, decode_names, encode_names, names_in
from .rows import Data, Rows, Tally, spaced_positions
from .sequences import Layout, is_listed, sequences_of
from .source import Source
from .spread import SPREAD_ROWS, column_spread, spread_of, spread_sample

__all__ = [
    "FIELD_NAMES",
    "NAMES_KEY",
    "SPREAD_ROWS",
    "Batch",
    "Data",
    "Dataset",
    "Fields",
    "Layout",
    "Names",
    "Rows",
    "Source",
    "Tally",
    "as_array",
    "as_tensor",
    "batches_of",
    "by_name",
    "check_fields",
    "column_spread",
    "decode_names",
    "encode_names",
    "is_listed",
    "matched",
    "named_fields",
    "names_in",
    "sequences_of",
    "spaced_positions",
    "spread_of",
    "spread_sample",
    "to_tensor",
    "unpack",
]
