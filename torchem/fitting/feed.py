"""Batches as a network takes them: dicts of tensors, with any fields that a loss needs."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..data import Fields, Names, as_tensor, batches_of, matched, named_fields
from ..model import Model

__all__ = ["Feed", "as_dict"]


def as_dict(batch: Any, fields: Fields, model: Model, names: Names) -> dict[str, Any]:
    """A list of sequences is padded. `names` is as for `matched`."""
    named = {
        name: value
        for name, value in matched(named_fields(batch, fields, model), names).items()
        if value is not None
    }
    if "x" not in named:
        raise ValueError(f"A batch has the fields {list(named)}, but it needs 'x'.")
    if isinstance(x := named["x"], list | tuple) and model.sequential and hasattr(x[0], "shape"):
        for name in named.keys() - {"sample_weight", "groups"}:
            named[name] = torch.nn.utils.rnn.pad_sequence(list(map(as_tensor, named[name])), True)
        named["lengths"] = list(map(len, x))
        named["x"] = named["x"] if named["x"].ndim > 2 else named["x"][..., None]
    is_text = lambda value: isinstance(value, list | tuple) and isinstance(value[0], str)  # noqa: E731
    return {
        name: value if is_text(value) else as_tensor(value, name) for name, value in named.items()
    }


class Feed:
    """Data in memory is one batch, or with `batch_size` is cut into batches of near that size."""

    def __init__(
        self,
        data: Any,
        aligned: dict[str, Any],
        fields: Fields,
        model: Model,
        batch_size: int | None = None,
    ) -> None:
        self.fields, self.model, self.batch_size = fields, model, batch_size
        self.whole: dict[str, Any] | None = None
        self.names = dict(model._column_names)
        sequences = (
            model.sequential and not fields and isinstance(data, list) and hasattr(data[0], "shape")
        )
        if sequences or hasattr(data, "shape") or isinstance(data, Mapping):
            self.whole = as_dict(
                {**aligned, **data} if isinstance(data, Mapping) else {"x": data, **aligned},
                None,
                model,
                self.names,
            )
        else:
            self.batches = batches_of(data, aligned, fields, model)
            if self.batches is not data:
                self.whole = as_dict(next(iter(self.batches)), fields, model, self.names)
            elif batch_size is not None:
                raise ValueError("The data already comes in batches; leave out batch_size.")
        if self.whole is not None and batch_size is not None:
            if model.sequential and self.whole["x"].ndim < 3:
                raise ValueError("batch_size counts sequences, so x must be a list or (B, T, ...).")
            if len(sizes := {len(value) for value in self.whole.values()}) > 1:
                raise ValueError(f"The fields have different numbers of rows: {sorted(sizes)}.")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.shuffled(None, self.count)

    @property
    def count(self) -> int:
        """The batches that `batch_size` makes."""
        return -(-len(self.whole["x"]) // self.batch_size) if self.whole and self.batch_size else 1

    def set_epoch(self, epoch: int) -> None:
        """A DistributedSampler shuffles anew only when it is told the epoch."""
        loader: Any = None if self.whole is not None else self.batches
        batch_sampler = getattr(loader, "batch_sampler", None)
        samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
        owners: dict[int, Any] = {id(one): one for one in (loader, batch_sampler, *samplers)}
        for owner in owners.values():
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def shuffled(self, generator: torch.Generator | None, count: int) -> Iterator[dict[str, Any]]:
        """In order, without a generator. A loader does its own shuffling."""
        if self.whole is None:
            yield from (
                as_dict(batch, self.fields, self.model, self.names) for batch in self.batches
            )
        elif self.batch_size is None:
            yield self.whole
        else:
            n = len(self.whole["x"])
            order = (
                torch.randperm(n, generator=generator, device="cpu")
                if generator
                else torch.arange(n, device="cpu")
            )
            for index in order.tensor_split(count):
                yield {
                    name: value[index] if isinstance(value, Tensor) else [value[i] for i in index]
                    for name, value in self.whole.items()
                }
