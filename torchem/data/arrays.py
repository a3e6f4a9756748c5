"""Tensors, arrays, lists and DataFrames as numbers of the right shape."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..numerics import dense

__all__ = ["Array", "as_aligned", "as_array", "as_rows", "as_tensor", "to_tensor"]

Array = Tensor | np.ndarray


def as_array(value: Any, name: str = "x") -> Array:
    """Real numbers, without a copy where they already are a tensor or an array."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            raise TypeError(f"{name} is sparse; pass {name}.to_dense(), in batches if it is large.")
        if value.is_complex():
            raise TypeError(f"{name} is complex; pass its real and imaginary parts as columns.")
        return value
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is sparse; pass {name}.toarray(), in batches if it is large.")
    try:
        if np.ma.isMaskedArray(value) and value.mask.any():
            value = np.ma.filled(value.astype(np.float64), np.nan)
        array = np.asarray(value)
        if array.dtype == object and hasattr(value, "isna"):  # pandas' nullable columns
            array = value.astype("Float64").to_numpy(np.float64, na_value=np.nan)
        elif array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    return array


def to_tensor(array: Array) -> Tensor:
    """A tensor that shares the array's memory where torch can."""
    if isinstance(array, Tensor):
        return array
    kind, size = array.dtype.kind, array.dtype.itemsize
    # torch has little arithmetic for the wide unsigned types, and no long double.
    dtype = np.float64 if size > 8 or (kind == "u" and size > 1) else array.dtype.newbyteorder("=")
    array = np.require(array, dtype, ["A"])
    if not array.flags.writeable:  # torch has no read-only tensors, but data is never written to
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, base=array))
    suits = all(stride >= 0 and not stride % array.itemsize for stride in array.strides)
    return dense(torch.from_numpy(array if suits else array.copy()))


def as_tensor(value: Any, name: str = "x") -> Tensor:
    return to_tensor(as_array(value, name))


def as_rows(x: Any, n_features: int) -> tuple[Any, tuple[int, ...]]:
    """An array as `(n, n_features)`, and the shape of its rows."""
    shape = tuple(x.shape)
    if shape[1:] == (n_features,):
        return x, shape[:1]
    if n_features == 1 and len(shape) <= 1:
        return x.reshape(-1, 1), shape
    if not shape or shape[-1] != n_features:
        remedy = "build the model with that n_features"
        if len(shape) == 2 and shape[0] == n_features:
            remedy = "transpose x, or " + remedy
        raise ValueError(
            f"x has shape {shape}, but the model has {n_features} feature(s), which must be the "
            f"last axis. If x has {shape[-1] if len(shape) > 1 else 1} feature(s), {remedy}."
        )
    return x.reshape(-1, n_features), shape[:-1]


def as_aligned(value: Any, name: str, row_shape: tuple[int, ...], most_axes: int) -> Array | None:
    """What goes with each row of x, as `(n, ...)`, with at most `most_axes` axes of its own."""
    if value is None:
        return None
    array = as_array(value, name)
    shape, own = tuple(array.shape), tuple(array.shape[len(row_shape) :])
    if own == (1,) and most_axes <= 1:
        own = ()
    if shape[: len(row_shape)] != row_shape or len(own) > most_axes:
        raise ValueError(
            f"{name} has shape {shape}, but the rows of x have shape {row_shape}. Give one "
            f"{'weight' if name == 'sample_weight' else 'entry'} a row."
        )
    return array.reshape(math.prod(row_shape), *own)
