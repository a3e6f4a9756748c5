"""Components that start out equal. Steps treat them alike, so only the start can part them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..composites.alternatives import Alternatives
from ..composites.switch import Switch
from ..data import Data, Rows
from ..fingerprint import fingerprints, has_repeats
from ..model import Model

__all__ = ["has_twins", "start_and_break_symmetry"]


def _keys(part: Any, shape: torch.Size) -> Tensor | None:
    """A hash of the given values of each model of `shape`, which begins the part's batch."""
    slots = [slot for slot in part.find() if not slot.is_placeholder]
    batched = all(len(slot.batch_shape) >= len(shape) for slot in slots)  # unlike an adapter
    if not (slots and batched) or all(slot.frozen for slot in part.find()):
        return None
    raws = (slot.read() for slot in slots)
    flat = [raw.expand(shape + raw.shape[len(shape) :]).reshape(*shape, -1) for raw in raws]
    return fingerprints(torch.cat(flat, -1))


def _with_twins(model: Model) -> Iterator[Any]:
    """The components of each mixture or HMM in which two have the same given values."""
    for switch in (module for module in model.modules() if isinstance(module, Switch)):
        parts, batch = switch.components, switch.batch_shape
        if isinstance(parts, Alternatives):
            for kind in dict.fromkeys(map(type, parts)):
                found = (_keys(part, batch) for part in parts if type(part) is kind)
                known = [keys for keys in found if keys is not None]
                if known and has_repeats(torch.stack(known, -1)):
                    yield parts
        elif (keys := _keys(parts, parts.batch_shape)) is not None and has_repeats(keys):
            yield parts


def has_twins(model: Model) -> bool:
    """Whether two components are placed at the same point, and no given value tells them apart."""

    def is_placed(parts: Any) -> bool:
        if isinstance(parts, Alternatives):
            return not parts.unplaced()
        return parts.centres() is not None or not any(s.is_placeholder for s in parts.find())

    return any(map(is_placed, _with_twins(model)))


def start_and_break_symmetry(
    model: Model, data: Data, sample: Rows, generator: torch.Generator, varied: bool = False
) -> None:
    """`Model.start_from`, after which twins get random scales, rates or odds of their own."""
    placeholders = [slot for slot in model.find() if slot.is_placeholder]
    suspect = has_twins(model)
    model.start_from(data, sample, generator, varied=varied)
    for parts in list(_with_twins(model)) if suspect else ():
        for slot in (slot for slot in parts.find() if slot in placeholders and not slot.tied):
            raw = slot.read()
            noise = torch.randn(raw.shape, generator=generator, device="cpu").to(raw) / 2
            slot.write(raw + noise * slot.constraint.logarithmic(raw))
