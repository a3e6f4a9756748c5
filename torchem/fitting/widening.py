"""A new model with float32 modules fits float64 data in float64, and goes back if it can.

Whether float32 weights can hold the optimum shows only once it is found. They cannot where a
covariate lies far from 0, as epoch seconds do, or where a regression is very precise.
"""

import copy

import torch
from torch import Tensor

from ..data import Dataset
from ..model import Model
from .network import evaluating
from .problem import Problem
from .stopping import default_tolerance

__all__ = ["narrow_if_harmless", "runs_in_float64"]

# In nats: a change that matters to no test or interval.
_HARMLESS = 0.005


def runs_in_float64(model: Model, data: Dataset) -> bool:
    """False if a module has float32 in its own code, as a constant or a cast."""
    given = data.spread_rows[:2].given
    for predictor in (one for one in model._all_predictors() if not one.linear):
        try:
            with evaluating(wide := copy.deepcopy(predictor).double()):
                wide(given)
        except RuntimeError:
            return False
    return True


def narrow_if_harmless(problem: Problem, log_likelihood: Tensor) -> Tensor:
    """Make the model float32 if that keeps its log-likelihood. Returns the one that it then has."""
    model = problem.model
    values = [slot.read() for slot in model.find()]
    harmless = max(_HARMLESS * problem.data.row_weight, default_tolerance(problem))
    model._place(torch.float32, model.device)
    narrowed = problem.log_likelihood().cpu()
    if ((narrowed - log_likelihood).abs() <= harmless).all():
        return narrowed
    model._place(torch.float64, model.device)
    for slot, value in zip(model.find(), values):
        slot.write(value)
    return log_likelihood
