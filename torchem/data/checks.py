"""Refuse data that a model cannot be fitted to, naming the row and the column."""

import functools
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .batches import Batch
from .rows import Tally
from .source import Source

__all__ = ["Census", "Reader", "check_fields", "refuse_faults", "take_census"]


class Reader(Protocol):
    """What the data's checks ask of a model."""

    conditional: bool
    n_labels: int
    batch_shape: torch.Size

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None: ...

    def tolerates(self, x: Tensor) -> Tensor: ...

    def measured(self, x: Tensor) -> Tensor: ...


class Census(NamedTuple):
    """The rows, those of positive weight, their weight, and the dtype and device that suit them.

    `widest` suits the covariates too. `counts` is each group's weight, and `unseen` marks the
    columns that are NaN throughout.
    """

    n_rows: int
    n_weighted: int
    n: float
    n_sequences: int
    dtype: torch.dtype
    widest: torch.dtype
    device: torch.device
    counts: Any
    unseen: Any

    @staticmethod
    def of_all(parts: list["Census"], whole: bool) -> "Census":
        """Of the ranks' shards. `whole` is False for one batch of many."""
        if not (parts := [part for part in parts if part.n_rows]):
            raise ValueError("The data has no rows. A fit needs at least one.")
        *sums, dtypes, widest, devices, counts, unseen = zip(*parts)
        if not sum(sums[1]):
            raise ValueError("Every sample_weight is zero. Give some rows a positive weight.")
        if whole and (never := torch.stack(unseen).all(0)).any():
            raise ValueError(
                f"Column {int(never.nonzero()[0])} of x is NaN in every row, so nothing can be "
                "learned of it. Drop that column."
            )
        promoted = (functools.reduce(torch.promote_types, one) for one in (dtypes, widest))
        by_group = None if counts[0] is None else sum(counts)
        return Census._make([*map(sum, sums), *promoted, devices[0], by_group, None])


def check_fields(model: Reader, given: Any, labels: Any, groups: Any = None) -> None:
    """Refuse covariates or labels that the model would ignore, or lacks."""
    if given is None and model.conditional:
        raise ValueError("The model has a module in place of a value, so it needs given=.")
    if given is not None and not model.conditional:
        raise ValueError(
            "given= would be ignored, since no value of the model depends on it. Put a module in "
            "place of a value, as in Normal(mean=nn.Linear(3, 1))."
        )
    if groups is not None and not model.batch_shape:
        raise ValueError("groups= sends each row to one model of a batch: give batch_shape=.")
    if labels is not None and not model.n_labels:
        raise ValueError("labels= names components, but the model is not a mixture.")
    if labels is not None and labels.ndim > 1 and labels.shape[1] != model.n_labels:
        raise ValueError(
            f"Soft labels need one column for each of the {model.n_labels} components, not "
            f"{labels.shape[1]}."
        )


def _not_finite(values: Tensor) -> Tensor | None:
    if not values.is_floating_point() or values.sum().isfinite():
        return None
    return ~values.isfinite()


def _faults(model: Reader, piece: Batch) -> Any:
    """Each field's name, values, bad entries and remedy."""
    x, weight, given, labels, groups, _ = piece
    if (bad := _not_finite(x)) is not None:
        remedy = "Drop that row, fill in a finite value, or for NaN pass missing=True to the model."
        yield "x", x, bad & ~model.tolerates(x), remedy
    if outside := model.unsupported(x):
        yield "x", x, *outside
    if weight is not None:
        remedy = "Weights are frequencies: make them finite and not negative."
        yield "sample_weight", weight, ~(weight.isfinite() & (weight >= 0)), remedy
    if given is not None and (bad := _not_finite(given)) is not None:
        yield "given", given, bad, "Covariates are not modelled: drop that row, or fill it in."
    if groups is not None:
        last = model.batch_shape.numel() - 1
        yield (
            "groups",
            groups,
            groups != groups.long().clamp(0, last),
            f"The batch has models 0 to {last}.",
        )
    if labels is not None and (labels := labels.double()).ndim > 1:
        bad = ~(labels.isfinite() & (labels >= 0)) | (labels.sum(1, keepdim=True) == 0)
        yield "labels", labels, bad, "Soft labels are not negative, and not all 0 in a row."
    elif labels is not None:
        bad = (labels != labels.round().clamp(-1, model.n_labels - 1)) & ~labels.isnan()
        yield "labels", labels, bad, f"Labels are 0 to {model.n_labels - 1}, or -1 for unknown."


def _suited(x: Tensor) -> torch.dtype:
    if x.is_floating_point():
        return x.dtype
    exact = x.element_size() <= 2 or x.abs().max() <= 1 << 24
    return torch.get_default_dtype() if exact else torch.float64


def refuse_faults(source: Source, model: Reader, piece: Batch, before: Tally) -> None:
    for name, values, bad, remedy in _faults(model, piece):
        if bad.any():
            raise ValueError(f"{source.locate(values, bad, before, piece.step, name)}. {remedy}")


def take_census(source: Source, model: Reader) -> Census:
    """Count the rows and refuse bad ones."""
    tally, n_weighted, n, counts = Tally(), 0, 0.0, None
    dtype, device, forms = torch.float32, torch.device("cpu"), set()
    unseen: Any = True
    widest = dtype
    for piece in source.pieces():
        x, weight, given, labels, groups, step = piece
        check_fields(model, given, labels, groups)
        forms.add(tuple(None if t is None else tuple(t.shape[1:]) for t in (given, labels, groups)))
        if len(forms) > 1:
            raise ValueError(
                f"From {tally.name(0, step)}, a field has another shape, or is absent. Give every "
                "batch the same fields, with -1 for unknown labels."
            )
        refuse_faults(source, model, piece, tally)
        dtype, device = torch.promote_types(dtype, _suited(x)), x.device
        widest = torch.promote_types(widest, dtype if given is None else _suited(given))
        if unseen is True or unseen.any():
            gaps = x[:1].isnan().cpu()
            unseen &= x.isnan().all(0).cpu() if gaps.any() else gaps[0]
        tally.add(len(x), step)
        n_weighted += len(x) if weight is None else int(weight.count_nonzero())
        n += len(x) if weight is None else float(weight.double().sum())
        if groups is not None:
            weights = None if weight is None else weight.double().cpu()
            own = groups.long().cpu().bincount(weights, model.batch_shape.numel()).double()
            counts = own.view(model.batch_shape) + (0 if counts is None else counts)
    dtypes = dtype, torch.promote_types(dtype, widest)
    return Census(tally.rows, n_weighted, n, tally.sequences, *dtypes, device, counts, unseen)
