"""Likelihoods compare only on the same rows, and by the same measure: mass or density."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..composites import Censored, Product, Transformed
from ..composites.alternatives import Alternatives
from ..composites.switch import Switch
from ..data import Batch, Rows, Source, is_listed, sequences_of
from ..families import PointMass
from ..families.categorical import Choice
from ..families.columnwise import Columnwise, is_count
from ..families.ellipsoid import Ellipsoid
from ..families.transitions import Transitions
from ..fitting import Options
from ..model import Model
from .likelihood import dataset_of

__all__ = ["comparable", "with_lags_of"]

# A model's data, and the keywords that describe it.
Observed = tuple[Any, dict[str, Any]]
# How an entry is scored. NaN is for one that is missing, or whose family does not say.
_MASS, _DENSITY, _BLEND = 1.0, 0.0, 0.5
_WORDS = {_MASS: "a probability", _DENSITY: "a density", _BLEND: "a blend of both"}


def _lags(model: Model) -> int:
    return getattr(model, "lags", 0)


@dataclass
class _LaterSteps:
    """One model's batches, without the steps that only a model of fewer than `lags` scores."""

    model: Model
    lags: int
    x: Any
    aligned: dict[str, Any]

    def __post_init__(self) -> None:
        self.n_features, options = self.model.n_features, Options(**self.aligned)
        self._column_names = self.model._column_names
        self.source = Source(self.x, options.aligned, options.fields, self)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.source)

    def is_one_batch(self, data: Any) -> bool:
        return is_listed(data, self.n_features) or hasattr(data, "shape")

    def intake(self, x: Any, **aligned: Any) -> tuple[Batch, None]:
        batch, _ = sequences_of(self.n_features, _lags(self.model), x, **aligned)
        kept = batch.step >= self.lags
        batch = batch.map(lambda tensor: tensor[kept.to(tensor.device)])
        step = batch.step - self.lags + _lags(self.model)
        return batch._replace(step=step if self.model.sequential else None), None


def _on_later_steps(model: Model, lags: int, x: Any, aligned: dict[str, Any]) -> Observed:
    if _lags(model) == lags:
        return x, aligned
    steps = _LaterSteps(model, lags, x, aligned)
    return list(steps) if steps.source.is_in_memory else steps, {}


def _of_alternatives(model: Alternatives, x: Tensor) -> Tensor:
    """A point mass takes its rows from every density; the other rows go to any part they suit."""
    taken, kinds = torch.zeros_like(x[:, :1], dtype=torch.bool), [torch.full_like(x, torch.nan)]
    for part, admitted in zip(model, model.admits(Rows(x))):
        if isinstance(part, PointMass):
            taken |= part.log_density(Rows(x)).isfinite().reshape(-1, len(x), 1).any(0)
        else:
            kinds.append(_measure(part, x).where(admitted[:, None], torch.nan))
    mean = torch.stack(kinds).nanmean(0)
    return mean.masked_fill((mean > _DENSITY) & (mean < _MASS), _BLEND).masked_fill(taken, _MASS)


def _measure(model: Any, x: Tensor) -> Tensor:
    """How the model scores each entry of `x`, `(n, n_features)`."""
    if model.discrete:
        return torch.full_like(x, _MASS)
    if isinstance(model, Switch):
        return _measure(model.components, x)
    if isinstance(model, Alternatives):
        return _of_alternatives(model, x)
    if isinstance(model, Product):
        kinds = torch.empty_like(x)
        for part, columns in zip(model.parts, model.columns):
            kinds[:, columns] = _measure(part, x[:, columns])
        return kinds
    if isinstance(model, Censored):
        exact = x[:, :1] == x[:, 1:] if model.kind == "interval" else x[:, 1:] != 0
        return _measure(model.base, x[:, :1]).where(exact, _MASS).expand_as(x)
    if isinstance(model, Transformed) and model.base.n_features == model.n_features:
        return _measure(model.base, model.own_x(0, x))
    density = torch.full_like(x, _DENSITY)
    if isinstance(model, Columnwise | Ellipsoid | Transformed):
        return density
    # A user's family of counts need not have said that it is discrete.
    return density.masked_fill(is_count(x.abs()), torch.nan)


def _refuse_other_measures(models: dict[str, Model], observed: Observed) -> None:
    first = next(iter(models.values()))
    if len({model.n_features for model in models.values()}) > 1:
        raise ValueError("The models must have the same n_features, to score the same data.")
    leaves = (family for model in models.values() for family in model.families())
    if len({one.discrete for one in leaves if not isinstance(one, Choice | Transitions)}) == 1:
        return
    names = list(models)
    for rows in dataset_of(first, *observed):
        x = rows.x.double()[rows.weights() > 0]
        kinds = torch.stack(
            [_measure(model, x.to(model.device)).cpu() for model in models.values()]
        )
        kinds = kinds.masked_fill(x.isnan().cpu(), torch.nan)
        most, least = kinds.nan_to_num(-1.0).max(0), kinds.nan_to_num(2.0).min(0)
        if len(places := (most.values > least.values).nonzero()):
            place = tuple(places[0].tolist())
            one, other = (
                f"{names[end.indices[place]]} gives {_WORDS[end.values[place].item()]}"
                for end in (most, least)
            )
            raise ValueError(
                f"For the value {x[place].item():g} in column {place[1]}, {one} and {other}. A "
                "density changes with the data's units, so the two likelihoods cannot be compared. "
                "Give each model the same discrete columns and point masses, or turn a density "
                "into probabilities of intervals by Censored(model, 'interval')."
            )


@torch.no_grad()
def comparable(
    models: dict[str, Model], x: Any, aligned: Sequence[dict[str, Any]]
) -> list[Observed]:
    """Each model's data and keywords, such that all score the same rows by the same measure."""
    lags = max(map(_lags, models.values()))
    observed = [_on_later_steps(m, lags, x, own) for m, own in zip(models.values(), aligned)]
    _refuse_other_measures(models, observed[0])
    return observed


def with_lags_of(model: Model, drawn: Tensor, rows: Rows) -> Rows:
    """The model's `rows` once for each group of draws, which take the place of x and its lags."""
    count, d = len(drawn) // len(rows), model.n_features
    own = rows.map(lambda t: t.repeat(count, *(1,) * (t.ndim - 1)))
    given: Any = own.given.double() if own.given is not None and _lags(model) else own.given
    for lag in range(1, _lags(model) + 1):
        inside = own.step >= _lags(model) + lag  # type: ignore[operator]
        given[inside, (lag - 1) * d : lag * d] = drawn.roll(lag, 0)[inside]
    groups = torch.arange(count, device=drawn.device).repeat_interleave(len(rows))
    return own.but(x=drawn, given=given, groups=groups)
