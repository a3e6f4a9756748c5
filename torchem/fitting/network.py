"""A model with an encoder before it and a loss beside it: one objective on one batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data import FIELD_NAMES
from ..model import Model
from .whitening import Whitening

__all__ = ["Encoded", "Loss", "Network", "Terms", "evaluating"]

Loss = Callable[[Tensor, dict[str, Any]], Tensor | Mapping[str, Tensor]]

_COLLAPSES = (
    "A trainable encoder on x would raise the likelihood by shrinking its codes. Have it return "
    "(codes, log_determinant), as a flow does; or pass a loss=, such as reconstruction, and the "
    "codes are then whitened; or freeze it; or, for covariates, pass encodes='given'."
)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Dropout and batch statistics would make the objective differ from pass to pass."""
    modules = [one for one in module.modules() if one.training]
    for one in modules:
        vars(one)["training"] = False
    try:
        yield
    finally:
        for one in modules:
            vars(one)["training"] = True


def _leaves_of(result: Tensor) -> list[Tensor]:
    """The Parameters that a result depends on, in a repeatable order."""
    waiting: list[Any] = [result.grad_fn]
    seen, leaves = {result.grad_fn, None}, []
    while waiting and (node := waiting.pop()):
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            leaves.append(node.variable)
        new = dict.fromkeys(parent for parent, _ in node.next_functions if parent not in seen)
        seen.update(new)
        waiting += new
    return leaves


class Encoded(NamedTuple):
    """A batch as it came and as the model takes it, and what the encoder returned."""

    batch: dict[str, Any]
    inner: dict[str, Any]
    codes: Tensor
    log_det: Tensor | float


@dataclass
class Terms:
    """Totals over rows: the log-likelihood, their weight, and each loss times that weight."""

    log_likelihood: Tensor
    n: Tensor
    losses: dict[str, Tensor]

    @property
    def objective(self) -> Tensor:
        return self.log_likelihood - sum(self.losses.values())

    def __add__(self, other: "Terms") -> "Terms":
        losses = {name: loss + other.losses[name] for name, loss in self.losses.items()}
        return Terms(self.log_likelihood + other.log_likelihood, self.n + other.n, losses)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Terms":
        losses = {name: function(loss) for name, loss in self.losses.items()}
        return Terms(function(self.log_likelihood), function(self.n), losses)


class Network(nn.Module):
    def __init__(
        self, model: Model, encoder: Any, encodes: str, loss: Loss | None, whiten: bool
    ) -> None:
        super().__init__()
        if encodes not in ("x", "given"):
            raise ValueError(f"encodes must be 'x' or 'given', not {encodes!r}.")
        if encoder is not None and not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be an nn.Module, not {encoder!r}.")
        self.model, self.encoder, self.encodes, self.loss = model, encoder, encodes, loss
        whitens = whiten and encoder is not None and encodes == "x" and loss is not None
        self.whitening = Whitening(model.n_features) if whitens else None
        # The Parameters that a loss uses and no module here owns, as of a decoder in a closure.
        self.borrowed: nn.ParameterList | None = None

    @property
    def is_bare(self) -> bool:
        return self.encoder is None and self.loss is None

    def _placed(self, batch: dict[str, Any]) -> dict[str, Any]:
        like = next(
            chain(
                () if self.encoder is None else self.encoder.parameters(), self.model.parameters()
            )
        )

        def place(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor) or name == "lengths":
                return value
            read = self.encoder is not None and (name == self.encodes or name not in FIELD_NAMES)
            return value.to(like.device, like.dtype if read and value.is_floating_point() else None)

        return {name: place(name, value) for name, value in batch.items()}

    def encode(self, batch: dict[str, Any]) -> Encoded:
        batch = batch if self.is_bare else self._placed(batch)
        inner = {name: value for name, value in batch.items() if name in FIELD_NAMES}
        if self.loss is None and len(inner) < len(batch):
            raise ValueError(
                f"Only a loss could read the field {(batch.keys() - inner.keys()).pop()!r}."
            )
        if self.encoder is None:
            return Encoded(batch, inner, batch["x"], 0.0)
        if (inputs := batch.get(self.encodes)) is None:
            raise ValueError("The encoder is on the covariates, so it needs given=.")
        real = None
        if "lengths" in batch and batch["x"].ndim > 2:
            real = (
                torch.arange(inputs.shape[1], device=inputs.device)
                < batch["lengths"].to(inputs.device)[:, None]
            )
            inputs = inputs.where(real.view(real.shape + (1,) * (inputs.ndim - 2)), 0)
            batch = {**batch, self.encodes: inputs}
        codes, log_det = self.encoder(inputs), 0.0  # type: Any, Any
        if isinstance(codes, tuple):
            codes, log_det = codes
            log_det = self._total(codes, log_det, batch.get("sample_weight"), real)
        elif self.encodes == "x" and any(p.requires_grad for p in self.encoder.parameters()):
            if self.loss is None:
                raise ValueError(_COLLAPSES)
            if self.whitening is not None:
                white = self.whitening.to(codes.device)(codes, real)
                return Encoded(batch, {**inner, "x": white}, codes, 0.0)
        return Encoded(batch, {**inner, self.encodes: codes}, codes, log_det)

    def _total(
        self, codes: Tensor, log_det: Tensor, weight: Tensor | None, real: Tensor | None
    ) -> Tensor:
        rows = codes.shape[:-1] if codes.ndim > 1 else codes.shape
        if self.encodes != "x" or log_det.shape not in ((), rows):
            raise ValueError(
                f"An encoder on x may return a log-determinant for each row, {tuple(rows)}, but "
                f"this one is on {self.encodes} and returned {tuple(log_det.shape)}."
            )
        terms = log_det.double().expand(rows)
        terms = terms if real is None else terms.where(real, 0.0)
        return (
            terms
            if weight is None
            else terms * weight.view(weight.shape + (1,) * (terms.ndim - weight.ndim))
        ).sum()

    def terms(self, encoded: Encoded) -> Terms:
        model, rows = self.model, self.model.read_batch(encoded.inner)
        total = model.total(rows) + encoded.log_det
        n, named = rows.weights().sum(), self._losses(encoded)
        return Terms(total, n, {name: n * loss.double().mean() for name, loss in named.items()})

    def borrow(self, batch: dict[str, Any]) -> None:
        """Find them, once, in the loss's graph."""
        if self.borrowed is None and self.loss is not None:
            with evaluating(self), torch.inference_mode(False), torch.enable_grad():
                losses, own = self._losses(self.encode(batch)).values(), set(self.parameters())
            found = dict.fromkeys(leaf for loss in losses for leaf in _leaves_of(loss))
            self.borrowed = nn.ParameterList(leaf for leaf in found if leaf not in own)

    def _losses(self, encoded: Encoded) -> Mapping[str, Tensor]:
        losses = {} if self.loss is None else self.loss(encoded.codes, encoded.batch)
        return losses if isinstance(losses, Mapping) else {"extra": losses}

    def forward(self, batch: dict[str, Any]) -> Terms:
        return self.terms(self.encode(batch))

    @torch.no_grad()
    def calibrate(self, batches: Iterable[dict[str, Any]]) -> None:
        """Set the whitening from all the data."""
        if (whitening := self.whitening) is not None:
            with evaluating(self):
                momentum, whitening.momentum, whitening.training = whitening.momentum, 0.0, True
                try:
                    whitening.count.zero_()
                    for batch in batches:
                        self.encode(batch)
                finally:
                    whitening.momentum = momentum
