"""The names of a DataFrame's columns. A model that was fitted on names matches later ones."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

__all__ = ["NAMES_KEY", "Names", "by_name", "decode_names", "encode_names", "names_in"]

# The columns of "x" and of "given", as far as they are known.
Names = dict[str, list[str]]
# In a state dict.
NAMES_KEY = "column_names"


def _frame(value: Any) -> Any:
    """A DataFrame of any library, if it has distinct strings for names."""
    if isinstance(value, Tensor) or not hasattr(value, "columns"):
        return None
    import narwhals  # only here, since importing it takes a while

    try:
        frame = narwhals.from_native(value, eager_only=True, pass_through=True)
    except narwhals.exceptions.DuplicateError:
        return None
    named = isinstance(frame, narwhals.DataFrame) and all(isinstance(c, str) for c in frame.columns)
    return frame if named else None


def _is_list_of_frames(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and hasattr(value[0], "columns")


def names_in(batch: Mapping[str, Any]) -> Names:
    """A list of sequences has those of its first."""
    values: dict[str, Any] = {field: batch.get(field) for field in ("x", "given")}
    frames = {k: _frame(v[0] if _is_list_of_frames(v) else v) for k, v in values.items()}
    return {field: frame.columns for field, frame in frames.items() if frame is not None}


def by_name(value: Any, names: Names, field: str) -> Any:
    """A DataFrame with just the named columns, in their order. Anything else stays as it is."""
    if field not in names:
        return value
    if _is_list_of_frames(value):
        return [by_name(one, names, field) for one in value]
    if (frame := _frame(value)) is None or frame.columns == names[field]:
        return value
    if absent := [name for name in names[field] if name not in frame.columns]:
        raise ValueError(
            f"{field} lacks the column(s) {absent[:8]}, which the model was fitted on. Rename its "
            f"columns, or pass {field}.to_numpy() to have them read by position."
        )
    return frame[:, [frame.columns.index(name) for name in names[field]]].to_native()


def encode_names(names: Names) -> Tensor:
    """As the bytes of JSON, since a state dict holds only tensors."""
    return torch.tensor(list(json.dumps(names).encode()), dtype=torch.uint8, device="cpu")


def decode_names(encoded: Tensor) -> Names:
    # State dicts get averaged, and then hold floats.
    return json.loads(bytes(encoded.float().round().byte().tolist()))
