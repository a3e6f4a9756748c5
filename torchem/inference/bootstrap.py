"""The bootstrap, with the replicates fitted as one batch."""

import warnings
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..composites import HMM
from ..composites.alternatives import Alternatives
from ..composites.switch import Switch
from ..data import Rows
from ..families.arguments import resolve_size
from ..fitting import FitWarning
from ..model import Model
from ..numerics import matching
from ..parameters import Angle
from .chart import natural_values, to_contrasts, working_copy
from .errors import ByPath, quantile_of
from .likelihood import dataset_of
from .refits import as_data, refit, replicates_at_once, split_keywords
from .simulation import draw_like, resample, unit_weights

__all__ = ["Bootstrap", "all_rows", "bootstrap", "seeded"]

_COMPARED_ROWS = 128


@dataclass
class Bootstrap:
    """`replicates` is a batch of fitted models, and `sound` marks those that converged."""

    replicates: Model
    sound: Tensor

    def _by_path(self, summarize: Any) -> Any:
        slots, known = self.replicates.named_slots(), {}
        for path, value in natural_values(self.replicates).items():
            value = value.detach()[self.sound]
            if path in slots and isinstance(angle := slots[path].constraint, Angle):
                middle = value.sin().sum(0).atan2(value.cos().sum(0))
                value = middle + angle.to_value(value - middle)  # so that none is a turn away
            known[path] = summarize(value)
        return ByPath(
            known, lambda path: summarize(attrgetter(path)(self.replicates).detach()[self.sound])
        )

    @property
    def standard_errors(self) -> dict[str, Tensor]:
        return self._by_path(lambda values: values.std(0))

    def intervals(self, level: float = 0.95) -> dict[str, tuple[Tensor, Tensor]]:
        """Percentile intervals."""
        quantile_of(level)
        return self._by_path(
            lambda v: (v.quantile((1 - level) / 2, 0), v.quantile((1 + level) / 2, 0))
        )


def seeded(seed: int | None, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(
        int(torch.randint(2**62, ())) if seed is None else seed
    )


def all_rows(model: Model, x: Any, aligned: dict[str, Any]) -> Rows:
    if model.batch_shape:
        raise ValueError("Resampling takes one model, not a batch.")
    return Rows.join(list(dataset_of(model, x, aligned)))


def _align(model: Any, replicates: Any, rows: Rows) -> None:
    """Put each replicate's components in the original's order, unless they are told apart."""
    if (
        not isinstance(model, Switch)
        or isinstance(model.components, Alternatives)
        or rows.labels is not None
    ):
        return
    fixed = any(slot.edge is not None and (slot.edge.abs() == 2).any() for slot in model.find())
    if fixed or model.has_priors or any(slot.frozen and not slot.tied for slot in model.find()):
        return
    rows = rows[:: 1 if model.sequential else -(-len(rows) // (_COMPARED_ROWS * model.n_labels))][
        : 1 << 14
    ]
    ours, theirs = (one.per_row(one.responsibilities, rows).double() for one in (model, replicates))
    order, k = matching(ours @ theirs.mT), model.n_labels

    def permute(slot: Any, axis: int, shape: Any = None) -> None:
        raw = slot.read().view(shape or slot.raw.shape)
        index = order.view(-1, *(1,) * (axis - 1), k, *(1,) * (raw.ndim - axis - 1))
        slot.write(raw.take_along_dim(index, axis).reshape(slot.raw.shape))

    own = set(replicates.find()) - set(replicates.components.find())
    for slot in replicates.components.find():
        if slot.batch_shape[1] == k:
            permute(slot, 1)
    for family in (one for one in replicates.families() if one.find()[0] in own):
        if not all(one.linear for one in family.predictors().values()):
            raise ValueError("The components of a network's gate cannot be put in order.")
        for slot in family.find():
            shape = len(order), family.n_features, k, -1
            permute(slot, 2, shape)
            if isinstance(model, HMM) and family is replicates.moves:
                permute(slot, 1, shape)


@torch.inference_mode(False)
@torch.no_grad()
def bootstrap(
    model: Model,
    x: Any,
    n: int = 1000,
    kind: str = "nonparametric",
    *,
    seed: int | None = None,
    **keywords: Any,
) -> Bootstrap:
    """Refit a fitted model, from its own values, to n data sets like `x`.

    "nonparametric" redraws rows, or an HMM's sequences. "parametric" draws from the model, with the
    same covariates and gaps. The keywords are those of the data, and of `em`, such as `tol`.

    >>> import torchem as te
    >>> result = bootstrap(te.Poisson(rate=4.0), [4] * 100, kind="parametric", seed=0)
    >>> round(result.standard_errors["rate"].item(), 1)
    0.2
    """
    if kind not in ("nonparametric", "parametric"):
        raise ValueError(f"kind must be 'nonparametric' or 'parametric', not {kind!r}.")
    if any(slot.is_placeholder for slot in model.find()):
        raise ValueError("The model has not been fitted. Fit it to this data first.")
    (aligned, options), work, n = (
        split_keywords(keywords),
        working_copy(model),
        resolve_size("n", n),
    )
    rows, generator = all_rows(work, x, aligned), seeded(seed, model.device)
    rows = unit_weights(rows) if kind == "parametric" else rows
    replicates, statuses, size = work.replicas(n), [], replicates_at_once(work, rows)  # type: Any, list[str], int
    for done in range(0, n, size):
        some = work.replicas(count := min(size, n - done))
        data = (
            draw_like(work, rows, count, generator)
            if kind == "parametric"
            else resample(rows, count, generator)
        )
        for slot in some.find():  # a zero that this data gave need not hold for a replicate
            slot.write(
                slot.constraint.softened(slot.read(), 1e-6) if not slot.frozen else slot.read()
            )
        statuses += refit(some, as_data(data), **options).statuses
        for whole, part in zip(replicates.find(), some.find()):
            whole.raw[done : done + count] = part.raw
            if whole.edge is not None:
                whole.edge[done : done + count] = part.edge
    _align(work, replicates, rows)
    to_contrasts(replicates)
    exact = options.get("tol") == 0
    sound = torch.tensor(
        [status == "converged" or exact for status in statuses], device=model.device
    )
    if not sound.all():
        warnings.warn(
            f"{int((~sound).sum())} of {n} replicates did not converge, and are left out.",
            FitWarning,
            stacklevel=4,
        )
    return Bootstrap(replicates, sound)
