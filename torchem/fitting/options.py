"""The keywords that all fits share."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..data import Fields
from .result import Progress

__all__ = ["Options"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `em`, `mle` and `GEMTrainer.fit`.

    Attributes:
        sample_weight: a frequency for each row.
        given: covariates for each row, for the modules that stand in place of values.
        labels: each row's component, or -1 if unknown; or its plausibility under each, `(n, K)`.
        lengths: of an HMM's padded sequences.
        groups: the one model of the batch that each row goes to.
        fields: the names of a batch's fields, such as `("x", None)`.
        max_iter: the most iterations.
        tol: stop when the estimated gain still to come is below this, in nats for the whole
            data. 0 runs exactly `max_iter` iterations. The default grows with the data.
        restarts: how many starts to try. The default suits the problem for a fresh model, and
            continues from the current values for a fitted one.
        seed: makes the start repeatable without touching torch's global generator.
        validation: held-out data in any form, with its own fields as a dict. It is scored after
            each iteration.
        patience: stop after this many iterations without a better held-out objective, and return
            to the best. None only records it.
        log_dir: write TensorBoard curves there.
        writer: or write them through this `SummaryWriter`, which stays open.
        checkpoint: a file that the fit saves its state to, and resumes from if it exists.
        checkpoint_seconds: the least time between saves. One is always made at the end.
        process_group: each of these processes passes its own share of the data.
        progress: show a bar. By default it appears on long fits, after two seconds.
        callback: called with a `Progress` after each iteration; returning True stops the fit.
        backend: "auto", "torch", "numba" or "triton".
        cuda_graph: replay the E- and M-steps as CUDA graphs. The data must be on the device.
    """

    sample_weight: Any = None
    given: Any = None
    labels: Any = None
    lengths: Any = None
    groups: Any = None
    fields: Fields = None
    max_iter: int = 2000
    tol: float | None = None
    restarts: int | None = None
    seed: int | None = None
    log_dir: str | os.PathLike[str] | None = None
    writer: Any = None
    validation: Any = None
    patience: int | None = 10
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_seconds: float = 30.0
    process_group: Any = None
    progress: bool | None = None
    callback: Callable[[Progress], Any] | None = None
    backend: str = "auto"
    cuda_graph: bool = False

    @property
    def aligned(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("sample_weight", "given", "labels", "lengths", "groups")
        }

    def __post_init__(self) -> None:
        if not isinstance(self.max_iter, Integral) or self.max_iter < 0:
            raise ValueError(f"max_iter must be an integer of at least 0, not {self.max_iter!r}.")
        if self.tol is not None and not self.tol >= 0:
            raise ValueError(f"tol must be at least 0, not {self.tol!r}.")
        for name, value in (("restarts", self.restarts), ("patience", self.patience)):
            if value is not None and (not isinstance(value, Integral) or value < 1):
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise ValueError(f"seed must be an integer, not {self.seed!r}.")
