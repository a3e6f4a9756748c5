"""What TensorBoard shows. Its library loads only when it is used."""

import copy
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..composites import Mixture
from ..composites.switch import Switch
from ..data import Rows
from ..families.elliptical import Elliptical
from ..model import Model
from ..parameters import Slot
from ..statistics import add_up
from .network import Terms, evaluating
from .result import FitWarning

__all__ = ["Board"]

# Curves that cost a pass over a sample are written at each of the first steps, and then less often.
_EARLY, _STRIDE = 50, 10
_MOST_CURVES = 32
_PICTURED_STEPS = 1000


class Board:
    """A batch of models logs its mean. Values for each observation, except `objective`."""

    def __init__(self, log_dir: str | os.PathLike[str] | None, writer: Any = None) -> None:
        self.is_ours = writer is None
        if writer is None:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(os.fspath(log_dir or ""), flush_secs=10)
        self.writer = writer
        self._earlier: Any = None
        self._last: float | None = None
        self._skipped = 0

    def close(self) -> None:
        (self.writer.close if self.is_ours else self.writer.flush)()

    def write(
        self,
        step: int,
        model: Model,
        n: float,
        objective: Tensor,
        scalars: dict[str, Any],
        sample: Callable[[], Rows],
    ) -> None:
        total = objective.mean().item()
        scalars = {"objective": total, **scalars}
        if self._last is not None:
            scalars["gain"] = total / n - self._last
        self._last = total / n
        if step < _EARLY or not step % _STRIDE:
            with evaluating(model):
                scalars |= self._details(model, sample())
        if step + 1 < _EARLY or not (step + 1) % _STRIDE:
            self._earlier = copy.deepcopy(model).eval()
        for name, value in scalars.items():
            self.writer.add_scalar(name, float(value), step)

    def _details(self, model: Model, rows: Rows) -> dict[str, Any]:
        """Q and F are under the posterior of the step before."""
        earlier = self._earlier or model
        chunks = rows.chunks(max(model.width(rows), model.n_latent * model.batch_shape.numel()))
        q, entropy = add_up(
            model.bound(one, one.weights().expand(*model.batch_shape, -1), earlier)
            for one in chunks
        )
        n = rows.weights().sum()
        details = {"Q": q.mean() / n, "F": (q + entropy).mean() / n}
        if isinstance(model, Switch):
            if isinstance(model, Mixture) and not model.mixing.conditional:
                weights = model.log_weights().exp()
            else:
                weights = model.per_row(model.responsibilities, rows).double() @ rows.weights() / n
            details["effective_components"] = torch.special.entr(weights).sum(-1).exp().mean()
            if weights.numel() <= _MOST_CURVES:
                details |= {f"weights/{k}": weight for k, weight in enumerate(weights.flatten())}
        normals = (
            one
            for one in model.families()
            if isinstance(one, Elliptical) and isinstance(one.scatter, Slot)
        )
        if logs := [
            one.structure.constraint.log_scales(one.scatter.read()).min() for one in normals
        ]:
            details["smallest_variance"] = (2 * min(logs)).exp()
        return details

    def write_pictures(self, step: int, model: Model, rows: Rows) -> None:
        """The rows by cluster for the projector, and with matplotlib, a 1-D or 2-D fit."""
        if model.batch_shape:
            return
        if isinstance(model, Switch) and model.n_features > 1:
            clusters = model.per_row(model.responsibilities, rows).argmax(0).tolist()
            self.writer.add_embedding(
                model.points(rows).x.float().cpu(), clusters, global_step=step, tag="clusters"
            )
        if (
            model.n_features <= 2
            and not model.conditional
            and importlib.util.find_spec("matplotlib")
        ):
            from matplotlib.figure import Figure

            from .. import plot

            figure = Figure(layout="tight")
            plot.density(model, rows.x, figure.add_subplot())
            self.writer.add_figure("fit", figure, step)

    def write_step(self, online: Any, terms: Terms, sample: Callable[[], Rows]) -> None:
        """Of one minibatch."""
        n, step = terms.n.item(), online.n_steps
        scalars = {f"loss/{name}": loss / n for name, loss in terms.losses.items()}
        scalars["log_likelihood"] = terms.log_likelihood.mean() / n
        if online.n_skipped > self._skipped:
            self._skipped = online.n_skipped
            warnings.warn(
                f"The batch of step {step} held NaN or had probability 0, and was skipped.",
                FitWarning,
                stacklevel=3,
            )
            return
        self.write(step, online.model, n, terms.objective, scalars, sample)
        if not step % _PICTURED_STEPS:
            self.write_pictures(step, online.model, sample())
        self.writer.flush()
