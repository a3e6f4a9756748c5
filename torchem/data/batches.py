"""One array, or a stream of batches, as pairs of rows and weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from .arrays import Array, as_array, as_rows, as_weights

__all__ = ["Fields", "batches_of", "unpack"]

Fields = Sequence[str | None] | None
_NAMES = ("x", "sample_weight")


def _holds_tensors(data: Sequence[Any]) -> bool:
    """Whether a list holds batches or fields, not numbers or NumPy rows."""
    first = data[0] if data else None
    if isinstance(first, list | tuple):
        return _holds_tensors(first)
    if isinstance(first, np.ndarray):
        return first.ndim > 1
    return isinstance(first, Mapping) or (isinstance(first, Tensor) and first.ndim > 0)


def batches_of(data: Any, sample_weight: Any, fields: Fields) -> Iterable[Any]:
    """Something that gives the same batches on every pass."""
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
            return [{"x": as_array(data), "sample_weight": sample_weight}]
        if isinstance(data, tuple) and len({getattr(part, "ndim", 0) for part in data}) > 1:
            data = [data]
    elif not isinstance(data, Iterable) or hasattr(data, "shape") or isinstance(data, range | str):
        return [{"x": as_array(data), "sample_weight": sample_weight}]
    if sample_weight is not None:
        raise ValueError(
            "With batches, the weights go in each batch: a dict with 'x' and 'sample_weight', or "
            "a pair with fields=('x', 'sample_weight')."
        )
    return data


def _are_fields(data: Sequence[Any]) -> bool:
    return bool(data) and hasattr(data[0], "shape")


def unpack(batch: Any, fields: Fields, n_features: int) -> tuple[Array, Array | None]:
    """A batch's rows `(n, n_features)` and weights `(n,)`."""
    if isinstance(batch, list | tuple) and (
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
    if "x" not in batch or not set(batch) <= set(_NAMES):
        raise ValueError(f"A batch has the fields {list(batch)}; it needs 'x' and takes {_NAMES}.")
    array = as_array(batch["x"])
    if tuple(array.shape) == (0,):
        array = array.reshape(0, n_features)
    x, row_shape = as_rows(array, n_features)
    return x, as_weights(batch.get("sample_weight"), row_shape)
