"""What a mixture and an HMM share: each row comes from one of K components."""

from typing import Any

import torch
from torch import Tensor, nn

from ..data import Data, Names, Rows
from ..families.arguments import Shape, resolve_batch, resolve_size
from ..hooks import Finding
from ..model import Model
from ..parameters import Device, Placement, Slot, as_value
from .alternatives import Alternatives
from .base import assemble, place_together

__all__ = ["Switch"]

# A component with less than this share of one row is empty.
_EMPTY = 0.01


def _stacked(component: Any, count: int | None, batch_shape: Shape, name: str) -> Model:
    """One model whose last batch axis holds the components."""
    if isinstance(component, list | tuple):
        if count not in (None, len(component)):
            raise ValueError(f"{name} is {count}, but the list has {len(component)}.")
        return Alternatives(assemble(component, batch_shape, None, None)[0])
    if not isinstance(component, Model):
        raise TypeError(f"component must be a torchem model such as Normal(), not {component!r}.")
    if count is not None:
        return component.repeated(
            len(component.batch_shape), resolve_size(name, count), afresh=True
        )
    if not component.batch_shape:
        raise ValueError(f"Give {name}, or a component whose last batch axis holds them.")
    return component


class Switch(Model):
    components: Any

    def _arrange(
        self,
        component: Any,
        count: int | None,
        values: dict[str, tuple[Any, int]],
        batch_shape: Shape,
        device: Device,
        dtype: torch.dtype | None,
    ) -> tuple[Model, Placement]:
        """Set the sizes. `values` holds the composite's own, each with its number of axes of K."""
        noun = "states" if self.sequential else "components"
        components = _stacked(component, count, batch_shape, f"n_{noun}")
        k, found = components.batch_shape[-1], [components.batch_shape[:-1]]
        own_dtype = None
        for name, (value, axes) in values.items():
            if isinstance(value, nn.Module):
                parameter = next(value.parameters(), torch.empty(0))
                own_dtype = dtype or parameter.dtype
                device = parameter.device if device is None else device
            elif (value := as_value(value, name)) is not None:
                if value.shape[-axes:] != (k,) * axes:
                    raise ValueError(
                        f"{name} has shape {tuple(value.shape)}, but there are {k} {noun}."
                    )
                found.append(value.shape[:-axes])
        batch = resolve_batch(batch_shape, *found)
        (components,), _ = assemble([components], (*batch, k), dtype, device)
        self.n_features, self.batch_shape, self.n_components = components.n_features, batch, k
        self.n_latent, self.n_labels = k * components.n_latent, k
        self.discrete = components.discrete
        return components, place_together([components], own_dtype, None, named=False)

    def _name_columns(self, names: Names) -> None:
        """The components take the same data, as in `components.mahalanobis(x)`."""
        super()._name_columns(names)
        self.components._name_columns(names)

    @staticmethod
    def below(rows: Rows) -> Rows:
        """The rows as the components see them. Labels name only the outermost components."""
        if rows.labels is None and rows.step is None:
            return rows
        return rows.remember("unlabelled", lambda: rows.but(labels=None, step=None))

    def _findings(self, slot: Slot, count: Tensor, counts: Tensor, data: Data) -> list[Finding]:
        """`diagnose`, given each component's `counts`. An empty one is blamed on `slot`."""
        empty = counts < _EMPTY * data.row_weight
        below = self.components.diagnose(
            counts.masked_fill(empty, 0.0), data.through(self.below, data.spread)
        )
        if isinstance(self.components, Alternatives):  # data may well have no outliers
            fitted = [i in self.components.fitted() for i in range(self.n_components)]
            empty &= torch.tensor(fitted, device=empty.device)
        return [
            Finding("empty", slot, empty & (count > 0).unsqueeze(-1), torch.zeros_like(counts)),
            *below,
        ]

    def embed(self, x: Tensor) -> Tensor:
        return self.components.embed(x)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        return self.components.unsupported(x)

    def tolerates(self, x: Tensor) -> Tensor:
        return self.components.tolerates(x)

    def measured(self, x: Tensor) -> Tensor:
        return self.components.measured(x)

    @property
    def n_measured(self) -> int:
        return self.components.n_measured
