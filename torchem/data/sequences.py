"""Sequences in any form as steps that lie end to end, and results back in that form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .arrays import as_tensor
from .batches import Batch

__all__ = ["Layout", "is_listed", "sequences_of"]


@dataclass
class Layout:
    """How the steps came.

    Attributes:
        lengths: of each sequence, on the host.
        shape: `(B, T)` if padded, and otherwise the number of steps in all.
        several: whether there is an axis of sequences; `listed`, whether they came as a list.
        kept: the places in the flattened shape that are modelled, or None for all.
    """

    lengths: Tensor
    shape: tuple[int, ...]
    several: bool
    listed: bool
    kept: Tensor | None = None

    def flatten(self, steps: Tensor) -> Tensor:
        steps = steps.flatten(0, len(self.shape) - 1)
        return steps if self.kept is None else steps[self.kept.to(steps.device)]

    def restore(self, steps: Tensor) -> Any:
        """The steps that are not modelled get 0, or -1 among integers."""
        if self.kept is not None:
            shape = torch.Size(self.shape).numel(), *steps.shape[1:]
            blank = steps.new_full(shape, 0 if steps.is_floating_point() else -1)
            steps = blank.index_copy_(0, self.kept.to(steps.device), steps)
        return (
            list(steps.split(self.lengths.tolist()))
            if self.listed
            else steps.unflatten(0, self.shape)
        )

    def per_sequence(self, values: Tensor) -> Tensor:
        return values if self.several else values[0]


def is_listed(x: Any, n_features: int) -> bool:
    """Whether it is a list of sequences, and not the nested numbers or the rows of one array."""
    if not isinstance(x, list | tuple) or not x:
        return False
    if hasattr(x[0], "shape"):
        return len(x[0].shape) == 2 or (len(x[0].shape) == 1 and n_features == 1)
    nested = all(isinstance(part, list | tuple) for part in x)
    return nested and len({len(part) for part in x}) > 1


def _join(parts: Any, name: str, lengths: list[int]) -> Tensor:
    if len(parts) != len(lengths):
        raise ValueError(f"x has {len(lengths)} sequences, but {name} has {len(parts)}.")
    tensors = [as_tensor(part, f"Sequence {i} of {name}") for i, part in enumerate(parts)]
    for i, (tensor, length) in enumerate(zip(tensors, lengths)):
        if tensor.shape != (expected := (length, *tensors[0].shape[1:])):
            raise ValueError(
                f"Sequence {i} of {name} has shape {tuple(tensor.shape)}, not {expected}."
            )
    return torch.cat(tensors)


def _layout(x: Tensor, lengths: Any) -> Layout:
    shape = tuple(x.shape[:2] if x.ndim == 3 else x.shape[:1])
    if lengths is None:
        return Layout(
            torch.full(shape[:-1] or (1,), shape[-1], device="cpu"), shape, x.ndim == 3, False
        )
    given = as_tensor(lengths, "lengths").cpu()
    if given.ndim != 1 or (x.ndim == 3 and len(given) != len(x)):
        raise ValueError(
            f"lengths has shape {tuple(given.shape)}, but x {tuple(x.shape)}. Give one a sequence."
        )
    if len(bad := ((given != given.long()) | (given < 0) | (given > shape[-1])).nonzero()):
        raise ValueError(
            f"Sequence {int(bad[0])} has length {given[bad[0]].item()}, but a length is a whole "
            f"number from 1 to {shape[-1]}."
        )
    if x.ndim < 3 and given.sum() != len(x):
        raise ValueError(
            f"x is {len(x)} steps end to end, but lengths adds up to {int(given.sum())}. A padded "
            "batch has three axes, (B, T, n_features)."
        )
    return Layout(given.long(), shape, True, False)


def sequences_of(
    n_features: int,
    lags: int,
    x: Any,
    lengths: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    **aligned: Any,
) -> tuple[Batch, Layout]:
    """Each sequence's first `lags` steps are not modelled, and each step is given as many."""
    if listed := is_listed(x, n_features):
        if lengths is not None:
            raise ValueError("A list of sequences shows its own lengths; leave out lengths=.")
        lengths = [len(part) for part in x]
        x = _join(x, "x", lengths)
        for name, value in aligned.items():
            if isinstance(value, list | tuple) and value and hasattr(value[0], "__len__"):
                aligned[name] = _join(value, name, lengths)
    if (x := as_tensor(x)).ndim not in (1, 2, 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but sequences are (T,), (T, D) or (B, T, D)."
        )
    if (x := x if x.ndim > 1 else x[:, None]).shape[-1] != n_features:
        raise ValueError(
            f"x has {x.shape[-1]} feature(s), but the model has {n_features}. One sequence is "
            "(T, n_features), and a padded batch is (B, T, n_features)."
        )
    layout = _layout(x, lengths)
    layout.listed, lengths = listed, layout.lengths
    if not len(lengths):
        raise ValueError("There are no sequences. Give at least one.")
    if len(short := (lengths <= lags).nonzero()):
        raise ValueError(
            f"Sequence {int(short[0])} has {int(lengths[short[0]])} steps, but needs "
            f"at least {lags + 1}."
        )
    batch, _ = Batch.of(n_features, x, **aligned)
    batch, counts = batch.map(as_tensor), lengths - lags
    step = _steps(counts, lags)
    if step.shape[0] < batch.x.shape[0]:
        starts = (
            lengths.cumsum(0) - lengths
            if x.ndim < 3
            else torch.arange(len(x), device="cpu") * x.shape[1]
        )
        layout.kept = kept = step + starts.repeat_interleave(counts)
        past = [batch.x[(kept - lag).to(x.device)] for lag in range(1, lags + 1)]
        batch = batch.map(lambda tensor: tensor[kept.to(tensor.device)])
        if lags:
            others = (
                [] if batch.given is None else [batch.given.reshape(len(kept), -1).to(x.device)]
            )
            batch = batch._replace(given=torch.cat([*past, *others], 1))
    for field, name, value in (
        ("weight", "sample_weight", sample_weight),
        ("groups", "groups", groups),
    ):
        if value is not None:
            if len(value := as_tensor(value, name).reshape(-1)) != len(lengths):
                raise ValueError(
                    f"{name} has {len(value)} entries, but there are {len(lengths)} sequence(s). "
                    f"Give one {field.removesuffix('s')} a sequence."
                )
            repeated = value.repeat_interleave(counts.to(value.device), output_size=len(step))
            batch = batch._replace(**{field: repeated})
    return batch._replace(step=step), layout


def _steps(counts: Tensor, first: int) -> Tensor:
    """Each step's number in its own sequence, which has `counts` of them from `first` on."""
    if counts.shape[0] == 1:
        return torch.arange(first, first + int(counts), device="cpu")
    increments = torch.ones(int(counts.sum()), dtype=torch.long, device="cpu")
    increments[0] = first
    increments[counts.cumsum(0)[:-1]] = 1 - counts[:-1]
    return increments.cumsum_(0)
