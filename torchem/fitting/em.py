"""Expectation-maximisation."""

from typing import Any

from ..model import Model
from .driver import check_model, fit
from .methods import ACCELERATED_EM, TEXTBOOK_EM
from .options import Options
from .result import Fit

__all__ = ["em"]


def em(model: Model, data: Any, *, accelerate: bool = True, **options: Any) -> Fit:
    """Fit a model in place by closed-form M-steps.

    By default a fresh model's start is the best of several, and steps are extrapolated wherever
    that does not lower the likelihood. `accelerate=False` is textbook EM from one start. The other
    keywords are those of `Options`.

    >>> import torchem as te
    >>> coin = te.Bernoulli()
    >>> em(coin, [1, 0, 1, 1]).converged, coin.probs.item()
    (True, 0.75)
    """
    check_model(model)
    closed = set(model.closed_form_slots())
    others = [
        path for path, slot in model.named_slots().items() if not slot.frozen and slot not in closed
    ]
    if others:
        raise ValueError(
            f"{others} have no closed-form update. Use GEMTrainer or mle, or freeze them."
        )
    return fit(model, data, Options(**options), ACCELERATED_EM if accelerate else TEXTBOOK_EM)
