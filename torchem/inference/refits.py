"""Fits that inference makes for itself, without warnings."""

from typing import Any

import torch
from torch import Tensor

from ..data import Batch, Rows
from ..fitting import Fit, Options
from ..fitting.driver import run
from ..fitting.methods import ACCELERATED_EM, TEXTBOOK_EM, natural_gradient
from ..model import Model

__all__ = ["as_data", "refit", "replicates_at_once", "split_keywords", "total_of"]

_NUMBERS_AT_ONCE = 1 << 23


def split_keywords(keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that describe the data, and those that steer a fit."""
    names = {*Options().aligned, "fields"}
    return {k: v for k, v in keywords.items() if k in names}, {
        k: v for k, v in keywords.items() if k not in names
    }


def as_data(rows: Rows) -> list[Batch]:
    return [Batch(rows.x, rows.weight, rows.given, rows.labels, rows.groups, rows.step)]


def replicates_at_once(model: Model, rows: Rows) -> int:
    width = rows.x.shape[1] + (0 if rows.given is None else rows.given[0].numel()) + 2
    return max(1, _NUMBERS_AT_ONCE // (len(rows) * width + 32 * model.n_parameters))


def refit(model: Model, data: Any, accelerate: bool = True, **options: Any) -> Fit:
    """In closed form where there is one."""
    closed = model.closed_form_slots()
    method = ACCELERATED_EM if accelerate else TEXTBOOK_EM._replace(searches=True)
    if len(closed) < sum(not slot.frozen for slot in model.find()):
        method = natural_gradient(closed)
    return run(model, data, Options(**{"progress": False, **options}), method)


@torch.no_grad()
def total_of(model: Model, blocks: Any) -> Tensor:
    return sum(map(model.total, blocks))  # type: ignore[return-value]
