"""TensorBoard curves and the progress bar. Their libraries load only when used."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .options import Options

__all__ = ["Monitor", "log_objective", "open_writer", "progress_bar"]

# Takes the iteration and the total objective.
Monitor = Callable[[int, Tensor], None]

_LONG_FIT_SECONDS = 2.0


def open_writer(log_dir: str | os.PathLike[str]) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(os.fspath(log_dir), flush_secs=10)


def log_objective(
    writer: Any, n: float, iteration: int, objective: Tensor, log_prior: Any = 0.0
) -> None:
    """A batch of models logs its mean."""
    writer.add_scalar("log_likelihood", (objective - log_prior).mean().item() / n, iteration)
    writer.add_scalar("objective", objective.mean().item(), iteration)


@contextmanager
def progress_bar(options: Options, n: float) -> Iterator[Monitor]:
    shown_from = time.monotonic() + (0 if options.progress else _LONG_FIT_SECONDS)
    bar: Any = None

    def show(iteration: int, objective: Tensor) -> None:
        nonlocal bar
        if bar is None and time.monotonic() >= shown_from:
            from tqdm.auto import tqdm

            total = options.max_iter if options.tol == 0 else None
            bar = tqdm(desc="fit", total=total, initial=iteration, leave=bool(options.progress))
        if bar is not None:
            bar.set_postfix_str(f"log-likelihood {objective.mean().item() / n:.6f}", refresh=False)
            bar.update(iteration - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
