"""One array, or a stream of batches, as rows and what is aligned with them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..kernels import Plan
from .arrays import as_aligned, as_array, as_rows, to_tensor
from .names import Names, by_name, names_in
from .rows import Rows

__all__ = [
    "FIELD_NAMES",
    "Batch",
    "Fields",
    "Intake",
    "batches_of",
    "matched",
    "named_fields",
    "unpack",
]

Fields = Sequence[str | None] | None
# The most axes that each field has beyond those of the rows.
_OWN_AXES = {"sample_weight": 0, "given": 8, "labels": 1, "groups": 0}
FIELD_NAMES = ("x", *_OWN_AXES, "lengths")


class Batch(NamedTuple):
    """Arrays or tensors with one row on each index of the first axis. All but `x` may be None."""

    x: Any
    weight: Any
    given: Any
    labels: Any
    groups: Any
    step: Any = None

    @staticmethod
    def of(n_features: int, x: Any, **aligned: Any) -> tuple["Batch", tuple[int, ...]]:
        """The batch, and the shape that its rows came in."""
        if aligned.pop("lengths", None) is not None:
            raise TypeError("lengths= is for an HMM; this model takes independent rows.")
        if unknown := set(aligned) - set(_OWN_AXES):
            raise TypeError(
                f"Unexpected keyword {unknown.pop()!r}; rows come with {list(_OWN_AXES)}."
            )
        x, shape = as_rows(x, n_features)
        others = [as_aligned(aligned.get(name), name, shape, n) for name, n in _OWN_AXES.items()]
        return Batch(x, *others), shape

    @property
    def width(self) -> int:
        """The numbers in a row, apart from its weight."""
        fields = self.x, self.given, self.labels
        return sum(math.prod(array.shape[1:]) for array in fields if array is not None)

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        return Batch(*[None if array is None else function(array) for array in self])

    def on(self, device: torch.device, plan: Plan) -> Rows:
        x, weight, given, labels, *others = self.map(lambda array: to_tensor(array).to(device))
        weight, labels = (None if t is None else t.double() for t in (weight, labels))
        return Rows(x, weight, plan, given, labels, *others)


class Intake(Protocol):
    """How a model takes its data."""

    n_features: int
    _column_names: Names

    def is_one_batch(self, data: Any) -> bool: ...

    def intake(self, x: Any, **aligned: Any) -> tuple[Batch, Any]: ...


def _holds_tensors(data: Sequence[Any]) -> bool:
    """Whether a list holds batches or fields, not numbers or NumPy rows."""
    first = data[0] if data else None
    if isinstance(first, list | tuple):
        return _holds_tensors(first)
    if isinstance(first, np.ndarray):
        return first.ndim > 1
    is_batch = isinstance(first, Mapping) or hasattr(first, "columns")
    return is_batch or (isinstance(first, Tensor) and first.ndim > 0)


def batches_of(data: Any, aligned: dict[str, Any], fields: Fields, model: Intake) -> Iterable[Any]:
    """Something that gives the same batches on every pass."""
    if not fields and model.is_one_batch(data):
        return [model.intake(data, **aligned)[0]]
    if isinstance(data, Iterator):
        raise TypeError(
            f"data is a one-shot {type(data).__name__}, but a fit makes many passes. Pass "
            "list(data), a DataLoader, or an object whose __iter__ starts again."
        )
    if isinstance(data, Dataset) and not isinstance(data, Iterable):
        raise TypeError("data is a torch Dataset; wrap it in a DataLoader to make batches.")
    if isinstance(data, Mapping) or (isinstance(data, tuple) and fields and _are_fields(data)):
        data = [data]
    elif isinstance(data, list | tuple):
        if not _holds_tensors(data):
            return [{"x": as_array(data), **aligned}]
        if isinstance(data, tuple) and len({getattr(part, "ndim", 0) for part in data}) > 1:
            data = [data]
    elif not isinstance(data, Iterable) or hasattr(data, "shape") or isinstance(data, range | str):
        return [{"x": as_array(data), **aligned}]
    for name, value in aligned.items():
        if value is not None:
            raise ValueError(
                f"With batches, {name} goes in each batch: a dict with 'x' and {name!r}, or a pair "
                f"with fields=('x', {name!r})."
            )
    return data


def _are_fields(data: Sequence[Any]) -> bool:
    return bool(data) and hasattr(data[0], "shape")


def named_fields(batch: Any, fields: Fields, model: Intake) -> Mapping[str, Any]:
    if not fields and model.is_one_batch(batch):
        batch = {"x": batch}
    elif isinstance(batch, list | tuple) and (
        _holds_tensors(batch) or (fields and _are_fields(batch))
    ):
        names = fields or ("x",)
        if len(names) != len(batch):
            raise ValueError(
                f"A batch has {len(batch)} fields, and fields={fields}. Name each one, with None "
                "for those to ignore, as in fields=('x', None)."
            )
        batch = {name: value for name, value in zip(names, batch) if name is not None}
    elif not isinstance(batch, Mapping):
        batch = {"x": batch}
    return batch


def matched(batch: Mapping[str, Any], names: Names) -> dict[str, Any]:
    """With its DataFrames' columns in the order of `names`, which learns any that it lacks."""
    names.update(names_in(batch) | names)
    return {field: by_name(value, names, field) for field, value in batch.items()}


def unpack(batch: Any, fields: Fields, model: Intake, names: Names) -> Batch:
    """One batch in any of its forms. `names` is as for `matched`."""
    if isinstance(batch, Batch):
        return batch
    batch = matched(named_fields(batch, fields, model), names)
    if "x" not in batch or not set(batch) <= set(FIELD_NAMES):
        raise ValueError(
            f"A batch has the fields {list(batch)}; it needs 'x' and takes {FIELD_NAMES}."
        )
    x = batch["x"] if model.is_one_batch(batch["x"]) else as_array(batch["x"])
    if getattr(x, "shape", None) == (0,):
        x = x.reshape(0, model.n_features)
    return model.intake(**{**batch, "x": x})[0]
