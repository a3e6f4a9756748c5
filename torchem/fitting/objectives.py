"""The quantities that EM climbs, as differentiable numbers."""

from typing import Any

import torch
from torch import Tensor

from ..data import as_tensor
from ..model import Model, with_aligned
from ..statistics import add_up

__all__ = ["free_energy", "q_function"]


def _bound(model: Model, x: Any, posterior: Any, aligned: dict[str, Any]) -> tuple[Tensor, Tensor]:
    rows = model.read_batch(with_aligned(x, **aligned))
    if rows.groups is not None:
        raise ValueError("Q and F take no groups=; pass one group's rows, or weights of 0 and 1.")
    chunks = rows.chunks(max(model.width(rows), model.n_latent * model.batch_shape.numel()))
    others: Any = [model if posterior is None else posterior] * len(chunks)
    if not isinstance(others[0], Model):
        if model.sequential:
            raise TypeError(
                "For an HMM, posterior is another HMM: each step's states are not enough."
            )
        q = as_tensor(posterior, "posterior").to(model.device, torch.float64)
        shape = (len(rows), *model.batch_shape, getattr(model, "n_components", 1))
        if q.numel() != torch.Size(shape).numel() or q.shape[-1] != shape[-1]:
            raise ValueError(f"posterior has shape {tuple(q.shape)}, but it must be {shape}.")
        others = q.reshape(shape).movedim(0, -1).split(len(chunks[0]), -1)
    return add_up(
        model.bound(chunk, chunk.weights().expand(*model.batch_shape, -1), other)
        for chunk, other in zip(chunks, others)
    )


def q_function(model: Model, x: Any, posterior: Any = None, **aligned: Any) -> Tensor:
    """Q(θ, θ') = Σᵢ E[log p(xᵢ, z | θ)] under p(z | xᵢ, θ'), in float64, `(*batch_shape,)`.

    `posterior` is the model at θ', or its `posterior(x)`. By default θ' is θ, held constant, and
    the gradient is then the log-likelihood's. The keywords are those of the forward pass.
    """
    return _bound(model, x, posterior, aligned)[0]


def free_energy(model: Model, x: Any, posterior: Any = None, **aligned: Any) -> Tensor:
    """F(q, θ) = Q + the entropy of q: a lower bound on the log-likelihood.

    `posterior` gives q as in `q_function`; as a tensor, it may be any distribution over the
    components, and receives gradients. F is the log-likelihood when q is the model's posterior.

    >>> import torchem as te
    >>> gmm = te.GaussianMixture(3, 2, dtype=torch.float64)
    >>> x = gmm.sample(10)
    >>> torch.allclose(free_energy(gmm, x), gmm(x).sum())
    True
    """
    q, entropy = _bound(model, x, posterior, aligned)
    return q + entropy
