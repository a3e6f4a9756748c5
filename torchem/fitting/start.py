"""The start: placeholders are set from the data, by one partition or by a search."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from .. import grouped
from ..composites import HMM, Mixture
from ..composites.alternatives import Alternatives
from ..composites.labels import as_shares
from ..composites.switch import Switch
from ..data import Data, Rows, column_spread
from ..model import Model
from .group_start import start_groups
from .options import Options
from .proxy import adopt_if_better, has_noise, start_by_proxy
from .sample import FEWEST_SAMPLED, sample_size, with_rare_rows
from .search import Search
from .twins import has_twins, start_and_break_symmetry

__all__ = ["generator_for", "start"]

# From this many components, or with fewer restarts, a search needs a simpler mixture's help.
_MANY_COMPONENTS, _FEW_RESTARTS = 5, 4
_TWIN_RESTARTS = 12
# With fewer, chance gains on the sample hide real ones.
_ROWS_PER_PARAMETER = 4
# Beyond this, rows times components times columns, a simpler model does the search.
_SEARCHED_NUMBERS = 1 << 23


def start(
    model: Model,
    data: Data,
    options: Options,
    searches: bool,
    *,
    networks: bool = False,
    twins: bool = False,
) -> None:
    """A fresh mixture gets a search if `searches`; any mixture gets one if restarts are asked.

    A module with hidden units starts as it was given, unless `networks`. So do components that
    were given equal, unless `twins`.
    """
    if data.counts is not None:
        _start_by_group(model, data, options, searches)
        return
    enough = options.max_iter and data.n_weighted > model.n_latent
    if twins and enough and model.is_apart and has_twins(model):
        options = replace(options, restarts=max(options.restarts or _TWIN_RESTARTS, 2))
    doubted = [
        weight
        for one in model._all_predictors()
        for weight in one.weights.values()
        if weight.is_doubtful and (networks or one.linear or one.is_shallow)
    ]
    if not doubted:
        _start(model, data, options, searches)
        return
    # A new layer's random weights suit only standardised covariates, but it may have been trained.
    as_given = copy.deepcopy(model)
    with ExitStack() as stack:
        for weight in doubted:
            stack.enter_context(weight.in_doubt())
        _start(model, data, options, searches)
    _start(as_given, data, options, searches=False)
    adopt_if_better(model, as_given, data.spaced(FEWEST_SAMPLED))


def _start_by_group(model: Model, data: Data, options: Options, searches: bool) -> None:
    """Each group's model from its own rows: all at once where that is possible, else in turn."""
    afresh = options.restarts is not None and options.restarts > 1
    slots = [s for s in model.find() if s.is_placeholder or (afresh and not s.frozen)]
    if not slots:
        return
    one, generator, count = (
        grouped.one_of(model),
        generator_for(options, data),
        model.batch_shape.numel(),
    )
    sample = data.sample(sample_size(one, 0), generator).but(groups=None, memo={})
    start(
        one,
        Data.of(sample, data.spread, one.batch_shape, data.length),
        Options(seed=generator.initial_seed()),
        False,
    )
    listed = isinstance(getattr(model, "components", None), Alternatives)
    together = not (listed or model.reads_values) and model.n_latent == max(model.n_labels, 1)
    values = [own.read().expand(count, *own.raw.shape).clone() for own in one.find()]
    if not together:
        rows: Any = data.sample(count * FEWEST_SAMPLED, generator)
        for group in range(count):
            if (
                len(own := rows[torch.eq(rows.groups, group)].but(groups=None, memo={}))
                >= model.n_latent
            ):
                one = grouped.one_of(model, group)
                seeded = replace(options, seed=generator.initial_seed() + group)
                spread = column_spread(own, one.measured)
                spread = spread.where(spread > 0, data.spread)
                start(one, Data.of(own, spread, one.batch_shape, data.length), seeded, searches)
                for value, slot in zip(values, one.find()):
                    value[group] = slot.read()
    for value, slot in zip(values, model.find()):
        if slot.is_placeholder or (slot in slots and not together):
            slot.write(slot.constraint.softened(value, 1 / len(sample)).view(slot.raw.shape))
    if together and model.n_labels and sample.labels is None:
        start_groups(model, data, slots, options.restarts or 1, generator)


def generator_for(options: Options, data: Data) -> torch.Generator:
    """The same on every rank."""
    seed = torch.randint(2**62, (), device="cpu") if options.seed is None else options.seed
    return torch.Generator().manual_seed(data.ranks.gather(int(seed))[0])


def _is_fresh(model: Model) -> bool:
    """Whether the data alone places the components, and restarts would place them differently."""
    if isinstance(model, HMM) and model.is_left_to_right():
        return False
    if isinstance(components := getattr(model, "components", None), Alternatives):
        unplaced = [components[index] for index in components.unplaced()]
        if sum(part.n_latent for part in unplaced) < 2:
            return False
    return model.centres() is None and all(
        one.linear or (one.conditional and one.is_shallow and one.can_repeat)
        for one in model._all_predictors()
    )


def _is_open(model: Model, sample: Rows) -> bool:
    """Whether there are components to find, which no label places."""
    if sample.labels is None:
        return model.n_latent > 1
    known = as_shares(sample.labels, model.n_labels)
    return not known.any(1).all() or (model.n_latent > model.n_labels and not known.any(0).all())


def _needs_proxy(model: Model, search: Search) -> bool:
    """Noise misleads k-means, and only a flat mixture that is quick has enough split-and-merge."""
    if not isinstance(model, Switch):
        return False
    labelled = search.sample.labels is not None
    if labelled or isinstance(model.components, Mixture) or has_noise(model):
        return True
    moves = not (model.sequential or isinstance(model.components, Alternatives))
    return model.n_latent >= _MANY_COMPONENTS and not (moves and search.restarts >= _FEW_RESTARTS)


def _start(model: Model, data: Data, options: Options, searches: bool) -> None:
    placeholders = any(slot.is_placeholder for slot in model.find())
    fresh = placeholders and _is_fresh(model)
    asked = model.n_latent > 1 and options.restarts is not None and options.restarts > 1
    if not placeholders and not asked:
        return
    if asked and not model.is_apart:
        raise ValueError("The models of the batch share a tied value, so none can restart alone.")
    generator = generator_for(options, data)
    per_model = model.n_parameters // model.batch_shape.numel()
    rows_needed = min(data.n_weighted, _ROWS_PER_PARAMETER * per_model)
    small = rows_needed * model.n_latent * model.n_features <= _SEARCHED_NUMBERS
    size = sample_size(model, rows_needed if small else 0)
    sample = data.sample(max(size, rows_needed) if asked else size, generator)
    if model.n_latent > 1 and len(sample) < data.n_weighted:
        sample = with_rare_rows(model, data, sample)
    if asked and not fresh:
        model.start_from(data, sample, generator)
        Search(model, data, sample, options, generator).run(model)
        return
    is_open = _is_open(model, sample)
    if not asked and not (searches and fresh and options.restarts is None and is_open):
        start_and_break_symmetry(model, data, sample, generator)
        return
    search, entrant = Search(model, data, sample, options, generator), None
    overfits = len(sample) < rows_needed and isinstance(model, Switch)
    if asked or (search.affordable and model.is_apart and not overfits and sample.labels is None):
        if is_open and _needs_proxy(model, search):
            start_by_proxy(entrant := copy.deepcopy(model), data, sample, options, generator)
        search.run(entrant)
    elif isinstance(model, Switch):
        start_by_proxy(model, data, sample, options, generator)
    else:
        model.start_from(data, sample, generator)
