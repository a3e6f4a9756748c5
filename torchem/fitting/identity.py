"""What tells one fit from another, so that a checkpoint resumes only its own."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..data import NAMES_KEY
from ..fingerprint import fingerprints
from ..parameters import Weight
from .options import Options
from .problem import Problem

__all__ = ["data_digest", "settings_of", "tensors_of", "values_of"]

_HASHED_AT_ONCE = 1 << 18


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its state dict, without the columns' names."""
    return {name: t for name, t in module.state_dict().items() if not name.endswith(NAMES_KEY)}


def settings_of(problem: Problem, method: str, options: Options) -> dict[str, Any]:
    """By the names that an error shows."""
    return {
        "method": method,
        "number of rows": problem.data.n_weighted,
        "model": {name: list(tensor.shape) for name, tensor in tensors_of(problem.module).items()},
        "set of frozen values": sorted(
            name for name, one in problem.module.named_parameters() if not one.requires_grad
        ),
        "seed": options.seed,
    }


def _digest(values: Tensor) -> int:
    """The same before and after a model becomes float64."""
    return zlib.crc32(values.detach().float().cpu().contiguous().numpy().data)


def values_of(problem: Problem) -> dict[str, int | str]:
    """A digest of each frozen or given value, or else "placeholder" or "fitted".

    The free weights of a module are left out, since a new process draws them anew.
    """
    values: dict[str, int | str] = {}
    for path, slot in problem.model.named_slots().items():
        if slot.frozen or not isinstance(slot, Weight):
            kind = "placeholder" if slot.is_placeholder else "fitted"
            values[path] = _digest(slot.read()) if slot.frozen or slot.is_given else kind
    own = set(problem.model.parameters())
    return values | {
        name: _digest(parameter)
        for name, parameter in problem.module.named_parameters()
        if not parameter.requires_grad and parameter not in own
    }


def data_digest(batches: Iterable[Iterable[Any]]) -> int:
    """Of batches that each list their fields. It does not depend on the order of the rows."""
    total = 0
    for batch in batches:
        fields = [field for field in batch if isinstance(field, Tensor) and field.ndim]
        for n in dict.fromkeys(map(len, fields)):  # a sequence's weight is not one a step
            aligned = [field.reshape(n, -1) for field in fields if len(field) == n > 0]
            size = max(1, _HASHED_AT_ONCE // max(1, sum(field.shape[1] for field in aligned)))
            for parts in zip(*(field.split(size) for field in aligned)):
                rows = torch.cat(
                    [part.detach().to(parts[0].device, torch.float64) for part in parts], 1
                )
                total += int(fingerprints(rows).sum())
    return total % 2**64
