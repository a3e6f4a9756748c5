"""Generalised EM: closed form where it exists, gradients elsewhere."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..data import Fields, by_name, spread_of
from ..families.arguments import resolve_size
from ..model import Model, with_aligned
from ..parameters import Slot
from .board import Board
from .driver import check_model, fit
from .feed import as_dict
from .methods import ACCELERATED_EM, natural_gradient, with_optimizer
from .network import Encoded, Loss, Network, Terms, evaluating
from .online import FORGETTING, OnlineEM
from .optimizers import Evaluation, OptimizerLike, SchedulerLike, Stepper
from .options import Options
from .problem import Method, raise_to_floors
from .result import Fit
from .training import Task, by_epochs, gradients_of, whole_batches

__all__ = ["GEMTrainer"]

# Of the default Adam: for a model's own values, and for a network's weights.
_LEARNING_RATE, _NETWORK_LEARNING_RATE = 1e-2, 1e-3
_EPOCHS = 100
# Codes keep moving, so running statistics must keep forgetting.
_LEAST_RATE = 0.05


def _rate_under_an_encoder(t: int) -> float:
    return max((t + 1) ** -FORGETTING, _LEAST_RATE)


class GEMTrainer:
    """Closed-form M-steps for the parameters that have them, and gradient steps for the rest.

    The objective is the log-likelihood, plus any log-determinant and log-prior, less n times any
    loss. The gradient is that of Q at the current posterior, which is the log-likelihood's.
    Printing a trainer shows how each parameter moves.

    Args:
        model: changed in place.
        optimizer: for the gradient steps, as in `mle`. It never moves closed-form parameters. A
            function gets the parameters of the model, the encoder and whatever the loss uses.
        encoder: a module applied to `x`, or to `given`. On `x` it must be frozen, or return
            `(codes, log_determinant)`, or come with a loss.
        loss: from the encoder's output and the batch, a dict, to a loss for each row or their
            mean; or to a dict of such terms.
        encodes: "x" or "given".
        whiten: what the model sees of a trainable encoder on `x` that has no log-determinant.
        gradient: paths of parameters to move by gradient although they have a closed form.
        scheduler: or a function that makes one from the optimizer. It steps with the optimizer;
            `ReduceLROnPlateau` steps after each iteration of a fit, on the held-out loss if any.
        clip: the largest norm of the gradient of the mean loss.
        log_dir: where `fit` and `step` write TensorBoard curves; or `writer`, to write through.
        online: keywords for the `OnlineEM` that takes minibatch M-steps, such as `momentum`,
            `n_rows` and `process_group`.

    >>> import torchem as te
    >>> trainer = GEMTrainer(te.Normal(), gradient=["mean"])
    >>> trainer.fit([1.0, 2.0, 6.0]).converged, round(trainer.model.mean.item(), 3)
    (True, 3.0)
    >>> trainer.plan()
    {'mean': 'gradient', 'covariance': 'closed form'}
    """

    def __init__(
        self,
        model: Model,
        optimizer: OptimizerLike = None,
        *,
        encoder: torch.nn.Module | None = None,
        loss: Loss | None = None,
        encodes: str = "x",
        whiten: bool = True,
        gradient: str | Iterable[str] = (),
        scheduler: SchedulerLike = None,
        clip: float | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        writer: Any = None,
        **online: Any,
    ) -> None:
        if encoder is not None and not online.keys() & {"momentum", "schedule"}:
            online["schedule"] = _rate_under_an_encoder
        self.model, self.online = model, OnlineEM(model, **online)
        self.network = Network(model, encoder, encodes, loss, whiten)
        paths = [gradient] if isinstance(gradient, str) else list(gradient)
        self._chosen = model.find(*paths) if paths else []
        self.log_dir, self.writer, self._board = log_dir, writer, None  # type: Any, Any, Board | None
        self._recipe, self._stepper = (optimizer, scheduler, clip), None  # type: Any, Stepper | None
        # Loaded states of what does not exist until the first batch.
        self._saved_stepper: dict[str, Any] | None = None
        self._saved_borrowed: dict[str, Tensor] = {}
        # What a loss uses shows only in its first graph.
        if isinstance(optimizer, Optimizer) or (optimizer is not None and loss is None):
            self._gradient_steps()

    @property
    def optimizer(self) -> Optimizer | None:
        return None if self._stepper is None else self._stepper.optimizer

    @property
    def n_steps(self) -> int:
        return self.online.n_steps

    def _split(self) -> tuple[list[Slot], list[Slot]]:
        """The unfrozen slots that move in closed form, and those that move by gradient."""
        closed = [slot for slot in self.model.closed_form_slots() if slot not in self._chosen]
        free = [slot for slot in self.model.find() if not slot.frozen]
        return closed, [slot for slot in free if slot not in closed]

    def _gradient_steps(self) -> tuple[Stepper | None, list[Any]]:
        """The optimizer, which is made at first need, and the parameters that it is to move."""
        closed, others = self._split()
        if self._stepper is None:
            own = {slot.raw for slot in self.model.find()}
            weights = [p for p in self.network.parameters() if p.requires_grad and p not in own]
            values, (optimizer, *settings) = [slot.raw for slot in others], self._recipe
            if not values and not weights:
                return None, []
            groups: Any = [{"params": values, "lr": _LEARNING_RATE}, {"params": weights}]
            optimizer = optimizer or torch.optim.Adam(groups, _NETWORK_LEARNING_RATE)
            self._stepper = Stepper(optimizer, values + weights, *settings)
            if self._saved_stepper:
                self._stepper.load_state_dict(self._saved_stepper)
        held, fixed = (
            (p for group in self._stepper.optimizer.param_groups for p in group["params"]),
            {slot.raw for slot in closed},
        )
        parameters = [p for p in held if p.requires_grad and p not in fixed]
        return self._stepper if parameters else None, parameters

    def _borrow(self, batch: dict[str, Any]) -> None:
        self.network.borrow(batch)
        if self._saved_borrowed and self.network.borrowed is not None:
            self.network.borrowed.load_state_dict(self._saved_borrowed)
            self._saved_borrowed = {}

    def plan(self) -> dict[str, str]:
        """For each parameter: "closed form", "gradient", "frozen" or "not in the optimizer"."""
        closed = {slot.raw for slot in self._split()[0]}
        named: dict[str, Any] = {path: slot.raw for path, slot in self.model.named_slots().items()}
        named |= {
            path: p for path, p in self.network.named_parameters() if not path.startswith("model.")
        }

        def method(parameter: Tensor) -> str:
            if parameter in closed or not parameter.requires_grad:
                return "closed form" if parameter in closed else "frozen"
            return (
                "not in the optimizer"
                if self._stepper and not self._stepper.holds(parameter)
                else "gradient"
            )

        return {path: method(parameter) for path, parameter in named.items()}

    def __repr__(self) -> str:
        width = max(map(len, plan := self.plan()))
        return "\n".join(
            ["GEMTrainer(", *(f"  {path:{width}}  {how}" for path, how in plan.items()), ")"]
        )

    def fit(
        self, data: Any, *, epochs: int | None = None, batch_size: int | None = None, **options: Any
    ) -> Fit:
        """Fit all the data at once, never lowering the objective; or by `epochs` of minibatches.

        `batch_size` cuts and shuffles data that is in memory. With an encoder or a loss, data that
        comes in batches is always fitted by epochs, 100 by default. A dict of data may hold more
        fields, for the loss. The other keywords are those of `Options`.
        """
        check_model(self.model)
        shared = {
            "log_dir": self.log_dir,
            "writer": self.writer,
            "process_group": self.online.ranks.group,
        }
        settings, (closed, others) = Options(**shared | options), self._split()
        self.online.running = None  # later steps go on from the fitted values
        if self.network.is_bare and epochs is None and batch_size is None:
            method = natural_gradient(closed) if others else ACCELERATED_EM
            if others and any(self._recipe) and (stepper := self._gradient_steps()[0]):
                method = with_optimizer(stepper, closed, safeguard=True)
            return fit(self.model, data, settings, method, self)
        if self.model.batch_shape:
            raise ValueError("Epochs, an encoder and a loss each take one model, not a batch.")
        task = Task(
            self.network, data, settings, batch_size and resolve_size("batch_size", batch_size)
        )
        self._borrow(next(iter(task.feed)) if self.network.loss is not None else {})
        self.network.calibrate(task.feed)
        if task.feed.whole is not None and epochs is None and batch_size is None:
            steps = partial(whole_batches, closed=closed, stepping=self._gradient_steps)
            method = Method("whole batches", steps)
        else:
            count = resolve_size("epochs", epochs, default=options.get("max_iter", _EPOCHS))
            settings, method = (
                replace(settings, max_iter=count, tol=0),
                Method("epochs", self._by_epochs),
            )
        # A search would fit the model's own layers to features that are about to change.
        searches = self.network.encoder is None or not self.model.conditional
        return fit(
            self.model, task, settings, method._replace(searches=searches, own_steps=False), self
        )

    def _by_epochs(self, problem: Any) -> Any:
        self.online.n_rows, self.online.ranks = (
            self.online.n_rows or problem.data.n,
            problem.data.ranks,
        )
        return by_epochs(problem, lambda batch: self._update(batch)[0])

    def observe(self, loss: float) -> None:
        if self._stepper is not None:
            self._stepper.observe(loss)

    @torch.inference_mode(False)
    @torch.no_grad()
    def step(self, batch: Any, *, fields: Fields = None, **aligned: Any) -> Tensor:
        """One update from one batch; returns its mean log-likelihood before the update.

        Closed-form parameters take a step of `OnlineEM`, and then the others one of the optimizer,
        by default Adam. The first batch starts a fresh model. The other keywords are those of the
        forward pass, and fields for the loss.
        """
        names = dict(self.model._column_names)
        batch = as_dict(with_aligned(batch, **aligned), fields, self.model, names)
        self._borrow(batch)
        terms, encoded = self._update(batch)
        self.model._name_columns(names)
        if (self.log_dir or self.writer) and self.online.ranks.leads:
            self._board = self._board or Board(self.log_dir, self.writer)
            self._board.write_step(self.online, terms, lambda: self.model.read_batch(encoded.inner))
        return terms.log_likelihood / terms.n

    def _update(self, batch: dict[str, Any]) -> tuple[Terms, Encoded]:
        network, online, (closed, others) = self.network, self.online, self._split()
        with torch.enable_grad():
            encoded = network.encode(
                {
                    k: v.clone() if torch.is_tensor(v) and v.is_inference() else v
                    for k, v in batch.items()
                }
            )
        inner = {name: value.detach() for name, value in encoded.inner.items()}
        (mean, n), summary = online.absorb(inner, None, closed), online.running
        assert summary is not None
        if network.is_bare and not others:
            return Terms(mean * n, n, {}), encoded
        with torch.enable_grad():
            terms = network.terms(encoded)
        (stepper, parameters), spread = self._gradient_steps(), spread_of(summary)

        @torch.enable_grad()
        def evaluate(terms: Terms | None = None) -> Evaluation:
            terms = terms or network(batch)
            prior = self.model.prior_at(spread) * terms.n / online.n_rows if online.n_rows else 0.0
            objective, gradients = gradients_of(terms.objective + prior, terms.n, parameters)
            objective, *gradients = online.ranks.total((objective, *gradients))
            return objective, gradients

        if stepper is not None:
            stepper.step(parameters, online.ranks.total(terms.n), evaluate(terms), evaluate)
            raise_to_floors(self.model, spread)
        return replace(terms, log_likelihood=mean * terms.n + encoded.log_det).map(
            Tensor.detach
        ), encoded

    @torch.no_grad()
    def encode(self, x: Any) -> Tensor:
        """The codes that the model takes, whitened if they were in training."""
        with evaluating(self.network):
            x = by_name(x, self.model._column_names, self.network.encodes)
            batch = as_dict({"x": x, self.network.encodes: x}, None, self.model, {})
            return self.network.encode(batch).inner[self.network.encodes]

    def state_dict(self) -> dict[str, Any]:
        """The model, the encoder, the loss's parameters, and the state of both kinds of step."""
        stepper = self._stepper.state_dict() if self._stepper else self._saved_stepper
        return {
            "network": self.network.state_dict(),
            "online": self.online.state_dict(),
            "stepper": stepper,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = dict(state["network"])
        if self.network.borrowed is None:
            names = [name for name in own if name.startswith("borrowed.")]
            self._saved_borrowed = {name.partition(".")[2]: own.pop(name) for name in names}
        self.network.load_state_dict(own)
        self.online.load_state_dict(state["online"])
        self._saved_stepper = state["stepper"]
        if self._stepper is not None and self._saved_stepper:
            self._stepper.load_state_dict(self._saved_stepper)
