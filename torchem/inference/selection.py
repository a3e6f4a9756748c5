"""Criteria for choosing among models. Lower is better for all but the held-out likelihood."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..fitting import FitWarning
from ..fitting.problem import Problem
from ..grouped import one_of
from ..model import Model
from ..statistics import add_up
from .bootstrap import all_rows, seeded
from .comparison import comparable
from .errors import table
from .likelihood import dataset_of
from .refits import as_data, refit, split_keywords, total_of

__all__ = ["Selection", "aic", "bic", "held_out_log_likelihood", "icl", "select"]

_CRITERIA = ("bic", "aic", "icl", "held_out")


@torch.no_grad()
def _criteria(
    model: Model, x: Any, aligned: dict[str, Any], entropy: bool = False
) -> dict[str, Tensor]:
    data = dataset_of(model, x, aligned)
    problem, total = Problem(model, data), total_of(model, data)
    count = model.n_parameters / problem.size
    found = {
        "log_likelihood": total,
        "aic": 2 * (count - total),
        "bic": count * problem.count.log() - 2 * total,
    }
    if entropy:
        if data.counts is not None:
            raise ValueError("icl takes no groups=.")
        width = model.n_latent * model.batch_shape.numel()
        chunks = (one for rows in data for one in rows.chunks(max(width, model.width(rows))))
        found["icl"] = found["bic"] + 2 * add_up(
            model.bound(c, c.weights().expand(*model.batch_shape, -1), model)[1] for c in chunks
        )
    return found


def aic(model: Model, x: Any, **aligned: Any) -> Tensor:
    """2 P - 2 log L, for the P free parameters."""
    return _criteria(model, x, aligned)["aic"]


def bic(model: Model, x: Any, **aligned: Any) -> Tensor:
    """P log n - 2 log L, where n is the sum of the weights, and counts an HMM's steps."""
    return _criteria(model, x, aligned)["bic"]


def icl(model: Model, x: Any, **aligned: Any) -> Tensor:
    """BIC plus twice the posterior's entropy, which favours clusters that are far apart."""
    return _criteria(model, x, aligned, entropy=True)["icl"]


@torch.no_grad()
def held_out_log_likelihood(
    model: Model, x: Any, folds: int = 5, *, seed: int | None = None, **keywords: Any
) -> Tensor:
    """The total over all rows, or sequences, each under a copy fitted afresh to the other folds."""
    (aligned, options), generator = split_keywords(keywords), seeded(seed, torch.device("cpu"))
    rows = all_rows(model, x, aligned)
    lengths = rows.offsets().diff() if model.sequential else torch.ones(len(rows), dtype=torch.long)
    if not 2 <= folds <= len(lengths):
        raise ValueError(
            f"folds must be from 2 to the number of rows or sequences, {len(lengths)}."
        )
    fold = (
        (torch.randperm(len(lengths), generator=generator) % folds)
        .repeat_interleave(lengths)
        .to(model.device)
    )
    total = rows.x.new_zeros(())
    for held in range(folds):
        own = one_of(model.replicas(1, True, generator)).double()
        refit(own, as_data(rows[fold != held]), seed=generator.initial_seed() + held, **options)
        total += own.total(rows[fold == held])
    return total


@dataclass
class Selection:
    """`table` has a dict for each candidate, best first; `pandas.DataFrame` takes it."""

    best: Model
    models: dict[str, Model]
    table: list[dict[str, Any]]
    criterion: str

    def __repr__(self) -> str:
        cells = [
            [f"{v:.2f}" if isinstance(v, float) else str(v) for v in row.values()]
            for row in self.table
        ]
        return "\n".join(table(list(self.table[0]), cells))


def _name(model: Any) -> str:
    kind = getattr(
        getattr(model, "components", model),
        "covariance_type",
        type(getattr(model, "components", model)).__name__,
    )
    return f"{kind}, K={max(model.n_labels, 1)}"


def _fit_and_score(
    model: Model, x: Any, aligned: dict[str, Any], criterion: str, options: dict[str, Any]
) -> dict[str, Any]:
    fit = refit(model, x, **aligned, **options)
    scores = _criteria(model, x, aligned, entropy=True)
    if criterion == "held_out":
        scores["held_out"] = held_out_log_likelihood(
            model, x, **aligned, **{**options, "seed": options.get("seed") or 0}
        )
    with torch.no_grad():
        collapsed = Problem(model, dataset_of(model, x, aligned)).penalty() > 0
    separated = any(repair.kind == "separation" for repair in fit.repairs)
    return (
        {"components": max(model.n_labels, 1), "parameters": model.n_parameters}
        | {key: float(value) for key, value in scores.items()}
        | {"status": "collapsed" if collapsed else "no_maximum" if separated else fit.status}
    )


def select(
    candidates: Iterable[Model] | Mapping[str, Model],
    x: Any,
    criterion: str = "bic",
    **keywords: Any,
) -> Selection:
    """Fit a copy of each candidate, and rank them by "bic", "aic", "icl" or "held_out".

    A fit that owes its likelihood to a collapsed component ranks below every healthy one. The
    keywords are those of a fit. Where HMMs differ in `lags`, all candidates score the steps after
    the largest. A probability is not ranked against a density.

    >>> import torchem as te
    >>> x = torch.cat([torch.randn(100), torch.randn(100) + 9])
    >>> select([te.GaussianMixture(k, 1) for k in (1, 2, 3)], x).best.n_components
    2
    """
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion must be one of {_CRITERIA}, not {criterion!r}.")
    named = (
        candidates.items()
        if isinstance(candidates, Mapping)
        else ((_name(m), m) for m in candidates)
    )
    models: dict[str, Model] = {}
    for name, candidate in named:
        if candidate.batch_shape:
            raise ValueError("Each candidate is one model, not a batch.")
        name = f"{name} ({len(models)})" if str(name) in models else str(name)
        models[name] = copy.deepcopy(candidate)
    if not models:
        raise ValueError("Give at least one candidate.")
    aligned, options = split_keywords(keywords)
    each = [aligned if one.conditional else {**aligned, "given": None} for one in models.values()]
    rows = [
        {"model": name} | _fit_and_score(model, *observed, criterion, options)
        for (name, model), observed in zip(models.items(), comparable(models, x, each))
    ]
    sign = -1 if criterion == "held_out" else 1
    rows.sort(key=lambda row: (row["status"] == "collapsed", sign * row[criterion]))
    if rows[0]["status"] != "converged":
        warnings.warn(
            f"The best candidate's fit ended as {rows[0]['status']!r}.", FitWarning, stacklevel=2
        )
    return Selection(models[rows[0]["model"]], models, rows, criterion)
