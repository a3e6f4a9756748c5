"""The start: placeholders are set from the data."""

import torch

from ..data import Data, Dataset, Rows
from ..model import Model, Start
from .options import Options
from .problem import Problem

__all__ = ["initialize", "start"]


def initialize(model: Model, data: Data, sample: Rows, generator: torch.Generator) -> None:
    """Set each placeholder from one k-means partition for each model of the batch."""
    slots = [slot for slot in model.find() if slot.is_placeholder]
    weights = sample.weights()
    centre = weights @ model.embed(sample.x).double() / weights.sum()
    model.initialize(
        Start(data, sample, Problem(model, data).request(slots), generator),
        lambda rows: rows.weights().expand(*model.batch_shape, -1),
        centre.expand(*model.batch_shape, -1),
    )


def start(model: Model, data: Dataset, options: Options, searches: bool) -> None:
    if not any(slot.is_placeholder for slot in model.find()):
        return
    seed = torch.randint(2**62, (), device="cpu") if options.seed is None else options.seed
    generator = torch.Generator().manual_seed(int(seed))
    initialize(model, data, data.sample(max(4096, 32 * model.n_latent), generator), generator)
