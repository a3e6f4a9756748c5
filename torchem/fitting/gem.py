"""Generalised EM: closed form where it exists, gradients elsewhere."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..data import Dataset, Fields, Source
from ..kernels import Plan
from ..model import Model, with_aligned
from ..parameters import Slot
from ..statistics import Statistics
from .driver import check_model, fit, prepared, refuse_impossible_rows
from .methods import accelerated_em, ascent, by_optimizer
from .monitors import log_objective, open_writer
from .optimizers import Evaluation, OptimizerLike, build, held_by, optimize
from .options import Options
from .problem import Method, log_likelihood_gradients, raise_to_floors, with_prior
from .result import Fit
from .start import start

__all__ = ["FORGETTING", "GEMTrainer"]

# Step t's statistics enter the running ones with weight t to the minus this.
FORGETTING = 0.6
# A model that comes with values counts as this many steps already taken.
_TRUSTED_STEPS = 10
_DEFAULT_LEARNING_RATE = 0.01


class GEMTrainer:
    """Closed-form M-steps for the parameters that have them, and gradient steps for the rest.

    The gradient is that of Q at the current posterior, which is the log-likelihood's.

    Args:
        model: changed in place.
        optimizer: for the gradient steps, as in `mle`. It never moves closed-form parameters.
        gradient: paths of parameters to move by gradient although they have a closed form.
        n_rows: the size of the whole data, against which `step` weighs a prior.
        log_dir: where `fit` and `step` write TensorBoard curves.

    >>> import torchem as te
    >>> trainer = GEMTrainer(te.Normal(), gradient=["mean"])
    >>> trainer.fit([1.0, 2.0, 6.0]).converged, round(trainer.model.mean.item(), 3)
    (True, 3.0)
    """

    def __init__(
        self,
        model: Model,
        optimizer: OptimizerLike = None,
        *,
        gradient: str | Iterable[str] = (),
        n_rows: float | None = None,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        check_model(model)
        paths = [gradient] if isinstance(gradient, str) else list(gradient)
        self.model, self.n_rows, self.log_dir = model, n_rows, log_dir
        self._chosen = model.find(*paths) if paths else []
        self.optimizer = build(optimizer, self._split()[1])
        self.n_steps = self._head_start = 0
        self._running: Statistics | None = None
        self._stepper = self.optimizer
        self._writer: Any = None

    def _split(self) -> tuple[list[Slot], list[Slot]]:
        """The unfrozen slots that move in closed form, and those that move by gradient."""
        closed = [slot for slot in self.model.closed_form_slots() if slot not in self._chosen]
        free = [slot for slot in self.model.find() if not slot.frozen]
        return closed, [slot for slot in free if slot not in closed]

    def fit(self, data: Any, **options: Any) -> Fit:
        """Fit all the data, never lowering the objective. The keywords are those of `Options`."""
        check_model(self.model)
        closed, others = self._split()
        method: Method = partial(ascent, closed=closed) if others else accelerated_em
        if others and self.optimizer is not None:
            method = partial(by_optimizer, optimizer=self.optimizer, closed=closed, safeguard=True)
        self._running = None  # later steps go on from the fitted values
        settings = Options(**{"log_dir": self.log_dir, **options})
        return fit(self.model, data, settings, method, searches=True)

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self, batch: Any, *, fields: Fields = None, **aligned: Any) -> Tensor:
        """One update from one batch; returns its mean log-likelihood before the update.

        Closed-form parameters follow a running average of their values and the batches'
        statistics. The first batch starts a fresh model. Gradient steps default to Adam. The
        other keywords are those of the forward pass.
        """
        model, batch = self.model, with_aligned(batch, **aligned)
        if (has_priors := model.has_priors) and self.n_rows is None:
            raise ValueError("A prior counts once for all the data: pass n_rows= to GEMTrainer.")

        def source() -> Source:
            return Source([batch], {}, fields, model)

        if not self.n_steps:
            starts = any(slot.is_placeholder for slot in model.find())
            self._head_start = 1 if starts else _TRUSTED_STEPS
            with prepared(model, source(), Plan(), whole=starts) as (data, commit):
                start(model, data, Options(), searches=False)
                commit()
        fresh = model.e_step(batch, fields=fields)
        if model.device.type == "cpu" and not fresh.usable():
            home = model.dtype, model.device
            refuse_impossible_rows(model, Dataset(source(), model, home, Plan(), False))
        self.n_steps += 1
        earlier = self._running or model.as_statistics(fresh)
        rate = (self.n_steps + self._head_start) ** -FORGETTING
        running = ((1 - rate) * earlier + rate * fresh).unless(~fresh.usable(), earlier)
        closed, others = self._split()
        model.m_step(running * (self.n_rows / running.n) if has_priors else running, only=closed)
        self._running = running
        if others:
            self._gradient_step(batch, fields, others, running.spread())
        if self.log_dir is not None:
            self._writer = self._writer or open_writer(self.log_dir)
            log_objective(self._writer, fresh.n.item(), self.n_steps, fresh.log_likelihood)
            self._writer.flush()
        return fresh.log_likelihood / fresh.n

    def _gradient_step(self, batch: Any, fields: Fields, slots: list[Slot], spread: Tensor) -> None:
        model, rows = self.model, self.model.read_batch(batch, fields)
        if self._stepper is None:
            self._stepper = torch.optim.Adam([slot.raw for slot in slots], _DEFAULT_LEARNING_RATE)
        slots, n = held_by(self._stepper, slots), rows.weights().sum()

        def evaluate() -> Evaluation:
            objective, gradients = log_likelihood_gradients(model, [rows], n, slots)
            if self.n_rows is not None and model.has_priors:
                objective, gradients = with_prior(
                    (objective, gradients), model, spread, slots, n / self.n_rows
                )
            usable = objective.isfinite().all()
            return objective, [gradient.where(usable, 0.0) for gradient in gradients]

        optimize(self._stepper, slots, n, evaluate(), evaluate)
        raise_to_floors(model, spread)
