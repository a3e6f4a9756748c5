"""A model as a tree of families: its parameters by path, its priors and its batch axes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from .data import NAMES_KEY, Names, decode_names, encode_names
from .hooks import Hooks
from .parameters import Predictor, Slot, as_value

__all__ = ["Tree"]

M = TypeVar("M", bound="Tree")


class Tree(Hooks):
    _column_names: Names = {}  # noqa: RUF012 (replaced, never changed)

    # Parameters.

    def freeze(self: M, *paths: str) -> M:
        """Hold parameters under every trainer, by path: `"components.mean"`. No path holds all."""
        for slot in self.find(*paths):
            slot.raw.requires_grad_(False)
        return self

    def unfreeze(self: M, *paths: str) -> M:
        for slot in self.find(*paths):
            slot.raw.requires_grad_(not slot.fixed)
        return self

    def assign(self: M, path: str, value: Any) -> M:
        """Set one parameter from a value in the shape that it reads back in."""
        owners = self._owners(path)
        if len(owners) != 1:
            raise ValueError(f"{path!r} names {len(owners)} parameters; assign them one by one.")
        family, name = owners[0]
        family.set_value(name, as_value(value, path))
        return self

    def set_prior(self: M, path: str, prior: Any) -> M:
        """Put a prior on the parameters at a path, so that fits find the posterior's mode.

        `prior` is a torch distribution of the value, a function from the value to its
        log-density, `NormalInverseWishart` or `Shrinkage`. None removes it.
        """
        owners = self._owners(path)
        adopted = [family.adopt_prior(name, prior) for family, name in owners]
        for (family, _), changes in zip(owners, adopted):
            priors = {**family.priors, **changes}
            family.priors = {name: one for name, one in priors.items() if one is not None}
        return self

    @torch.no_grad()
    def anchored(self: M, relevance: float = 16.0) -> M:
        """A copy whose prior is the present values, worth `relevance` rows for each component.

        Fitting it adapts a background model to a little new data.
        """
        if not 0 < relevance < torch.inf:
            raise ValueError(f"relevance must be positive and finite, not {relevance!r}.")
        model = copy.deepcopy(self)
        for family in model.families():
            if not all(slot.frozen for slot in family.find()):
                family.priors = family.anchors(relevance)
        for slot in model.find():
            slot.settle()
        return model

    def prior_at(self, spread: Tensor) -> Tensor:
        total = spread.new_zeros(self.batch_shape)
        for family, own in self.leaves(spread):
            for name, prior in family.priors.items():
                term = prior.log_density(family, name, own)
                total = total + term.reshape(*self.batch_shape, -1).sum(-1)
        return total

    @property
    def has_priors(self) -> bool:
        return any(family.priors for family in self.families())

    @property
    def takes_gaps(self) -> bool:
        return any(family.missing for family in self.families())

    @property
    def is_apart(self) -> bool:
        """Whether the models of the batch share no free value, as a tied covariance can be."""
        if not (axes := len(self.batch_shape)):
            return True
        free = (slot for slot in self.find() if not slot.frozen)
        return all(slot.batch_shape[:axes] == self.batch_shape for slot in free)

    @property
    def measures_information(self) -> bool:
        return any(family.measures_information for family in self.families())

    @property
    def reads_values(self) -> bool:
        """Whether its work depends on the data's values, so that `torch.vmap` cannot map it."""
        return any(
            m.branches or getattr(m, "missing", False)
            for m in self.modules()
            if isinstance(m, Tree)
        )

    @property
    def mixes_rows(self) -> bool:
        """Whether a user's module normalises over the rows, and so must see them all at once."""
        norms = (m for m in self.modules() if isinstance(m, _BatchNorm)) if self.conditional else ()
        return any(norm.training or not norm.track_running_stats for norm in norms)

    @property
    def n_parameters(self) -> int:
        """The degrees of freedom: frozen values and structural zeros do not count."""
        return sum(slot.n_free() for slot in self.find())

    @property
    def dtype(self) -> torch.dtype:
        return self._first_parameter().dtype

    @property
    def device(self) -> torch.device:
        return self._first_parameter().device

    @property
    def _can_widen(self) -> bool:
        """Whether it is new, and float32 only because its modules are by default."""
        predictors = self._all_predictors()
        if self.dtype != torch.float32 or not predictors:
            return False
        return all(one.can_widen for one in predictors) and all(
            not slot.dtype_is_named and slot.untouched for slot in self.find()
        )

    def _all_predictors(self) -> list[Predictor]:
        return [one for family in self.families() for one in family.predictors().values()]

    def _place(self, dtype: torch.dtype, device: torch.device) -> None:
        for slot in self.find():
            slot.place(dtype, device)

    def _name_columns(self, names: Names) -> None:
        if names != self._column_names:
            self._column_names = names

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._column_names:
            destination[prefix + NAMES_KEY] = encode_names(self._column_names)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + NAMES_KEY in state:
            self._name_columns(decode_names(state.pop(prefix + NAMES_KEY)))
        elif any(name.startswith(prefix) for name in state):
            self._column_names = {}
        saved = (tensor for name, tensor in state.items() if name.startswith(prefix))
        if any(getattr(t, "dtype", None) == torch.float64 for t in saved) and self._can_widen:
            self._place(torch.float64, self.device)
        super()._load_from_state_dict(state, prefix, *args)

    def _first_parameter(self) -> Tensor:
        """Every call asks, and `parameters()` would name each module on the way down."""
        module: Any = self
        while not module._parameters and module._modules:
            module = next(iter(module._modules.values()))
        for first in module._parameters.values():
            if first is not None:
                return first
        return next(self.parameters())

    # The tree.

    def find(self, *paths: str) -> list[Slot]:
        """The slots at or below the given paths; all of them for none."""
        slots = self.named_slots()
        found = [] if paths else list(slots.values())
        for path in paths:
            below = [slot for name, slot in slots.items() if f"{name}.".startswith(f"{path}.")]
            if not below:
                raise ValueError(f"The model has no parameter {path!r}; it has {list(slots)}.")
            found += below
        return found

    def _owners(self, path: str) -> list[tuple[Any, str]]:
        """The family of each slot at a path, and its name there."""
        slots = self.find(path)
        named = (
            (family, *pair) for family in self.families() for pair in family.named_slots().items()
        )
        return [(family, name) for family, name, slot in named if slot in slots]

    def families(self) -> Iterator[Any]:
        """The leaves of the tree."""
        return (module for module in self.modules() if isinstance(module, Tree) and module.is_leaf)

    def bounds(self, spread: Tensor) -> dict[Slot, tuple[Any, Any]]:
        """The least and greatest raw values, which keep the likelihood bounded."""
        return {
            family.slots[name]: pair
            for family, own in self.leaves(spread)
            for name, pair in family.limits(own).items()
            if isinstance(family.slots[name], Slot)
        }

    def repeated(
        self: M,
        position: int,
        size: int,
        afresh: bool = False,
        generator: torch.Generator | None = None,
        apart: bool = False,
    ) -> M:
        """A copy with one more batch axis. With `afresh`, unfrozen values become placeholders.

        A tied value with no batch axes is shared over the new one, unless the models are `apart`.
        """
        with torch.inference_mode(False):
            model = copy.deepcopy(self)
        for family in model.families():
            if apart and not family.batch_shape and any(slot.tied for slot in family.find()):
                family.untie()
            for slot in family.slots.values():
                slot.insert_axis(position, size, family.batch_shape, afresh, generator)
        model._reshape(lambda shape: (*shape[:position], size, *shape[position:]))
        return model

    def replicas(
        self: M, count: int, afresh: bool = False, generator: torch.Generator | None = None
    ) -> M:
        """`repeated` on a new first axis, whose models share nothing."""
        return self.repeated(0, count, afresh, generator, apart=True)

    def keep(self, index: Tensor) -> None:
        """Select along the first batch axis, in place, by an index `(kept, *batch_shape[1:])`."""
        for slot in self.find():
            aligned = index.view(index.shape + (1,) * (slot.raw.ndim - index.ndim))
            slot.rearrange(partial(torch.take_along_dim, indices=aligned, dim=0))
        self._reshape(lambda shape: (len(index), *shape[1:]))

    def _reshape(self, function: Callable[[torch.Size], tuple[int, ...]]) -> None:
        for module in self.modules():
            if isinstance(module, Tree):
                module.batch_shape = torch.Size(function(module.batch_shape))
