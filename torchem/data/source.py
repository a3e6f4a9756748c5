"""Data as the user gave it, read in pieces."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .arrays import to_tensor
from .batches import Batch, Fields, Intake, batches_of, matched, unpack
from .rows import Tally, stretches

__all__ = ["COPIED_NUMBERS", "Source"]

# Numbers in a block that has to be converted.
COPIED_NUMBERS = 1 << 22


@dataclass
class Source:
    """`aligned` holds the keywords that come with one array: weights, covariates and labels.

    Attributes:
        varies: whether a pass may give other rows than the one before, as minibatch training's do.
        names: of the columns: the model's, or else those of the first DataFrames.
    """

    data: Any
    aligned: dict[str, Any]
    fields: Fields
    model: Intake
    varies: bool = False

    def __post_init__(self) -> None:
        # The number of the batch that is being read, and the rows before it.
        self.place = 0, 0
        self.names = dict(self.model._column_names)
        if not self.fields:  # else a list is of fields, not of sequences or batches
            self.data = matched({"x": self.data}, self.names)["x"]
        self.aligned = matched(self.aligned, self.names)
        self.batches = batches_of(self.data, self.aligned, self.fields, self.model)

    @property
    def is_in_memory(self) -> bool:
        """Unlike a loader or a stream, whose batches are made anew on each pass."""
        return isinstance(self.batches, list | tuple)

    def __iter__(self) -> Iterator[Batch]:
        rows = 0
        for number, batch in enumerate(self.batches):
            try:
                unpacked = unpack(batch, self.fields, self.model, self.names)
            except (TypeError, ValueError) as error:
                if self.batches is not self.data:
                    raise
                raise type(error)(f"In batch {number}: {error}") from None
            self.place, rows = (number, rows), rows + len(unpacked.x)
            yield unpacked

    def pieces(self) -> Iterator[Batch]:
        """Detached tensors in the data's own dtype and place. Any that is a copy is small."""
        for batch in self:
            size = max(1, COPIED_NUMBERS // batch.width)
            for part in stretches(len(batch.x), size, batch.step):
                yield batch.map(lambda array: to_tensor(array[part]).detach())  # noqa: B023

    def locate(self, values: Tensor, bad: Tensor, before: Tally, step: Any, name: str) -> str:
        """Name the first entry at which `bad` holds."""
        width = math.prod(values.shape[1:])
        row, column = bad.reshape(-1, width).nonzero()[0].tolist()
        table: Any = self.data if name == "x" else self.aligned.get(name)
        title = f" ({list(table.columns)[column]!r})" if hasattr(table, "columns") else ""
        place = before.name(row, step) + (f", column {column}{title}" * (values.ndim > 1))
        if self.batches is self.data:
            place += (
                f", in batch {self.place[0]}"
                + f" at its row {before.rows + row - self.place[1]}" * (step is None)
            )
        return f"{name} is {values.reshape(-1, width)[row, column].item():g} at {place}"
