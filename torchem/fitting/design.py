"""A module as a regression: its design matrix, and coordinates that the covariates' units spare."""

from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from ..parameters import Predictor
from ..parameters.gauss_newton import jacobian_of

__all__ = ["Design", "orthonormal_basis"]

# A column is collinear if the others leave this share of its variation, or only its rounding.
_COLLINEAR, _ROUNDING = 1e-6, 1e-13


class Design:
    """A predictor's U raw outputs as `offset + matrix @ θ`, for its P free weights θ.

    It is taken at θ = 0, where no link is saturated, so that a GLM in any wrapping gives its
    covariates. A hidden layer has no effect there; a network is taken at its present weights.

    Attributes:
        is_glm: whether every weight acts at θ = 0.
    """

    def __init__(self, predictor: Predictor, given: Any) -> None:
        self.predictor, self.is_glm = predictor, True
        self.weights = {name: one for name, one in predictor.weights.items() if not one.frozen}
        self.width = sum(weight.event_shape.numel() for weight in self.weights.values())
        self._plain = predictor.linear and len(self.weights) == len(predictor.weights)
        if not self._plain:
            with torch.enable_grad():
                outputs, free = self._outputs(given)
                # Uneven factors, so that a centred covariate does not cancel.
                factors = torch.arange(outputs.numel(), device=outputs.device).cos()
                total = (outputs.flatten() * factors).sum() + 0 * free[0].sum()
            gradients = torch.autograd.grad(total, free, materialize_grads=True)
            self.is_glm = all(0 < one.to_dense().abs().max() < torch.inf for one in gradients)

    def _outputs(self, given: Any) -> tuple[Tensor, list[Tensor]]:
        """Of the batch's first model, `(n, U)`, and the free weights that they depend on."""
        one = self.predictor
        values = {
            name: weight.raw.detach().reshape(-1, *weight.event_shape)[0]
            for name, weight in one.weights.items()
        }
        for name in self.weights:
            values[name] = (values[name] * (not self.is_glm)).requires_grad_()
        dtype = next(iter(values.values())).dtype
        arguments = (one.inputs(given, dtype).clone(),) if one.conditional else ()
        outputs = functional_call(one.module, values, arguments).double()
        outputs = outputs.reshape(len(given) if arguments else 1, -1)
        outputs = outputs.expand(1 if given is None else len(given), one.event_shape.numel())
        if not one.returns_raw:
            outputs = one.constraint.to_raw(outputs.unflatten(1, one.event_shape)).flatten(1)
        return outputs, [values[name] for name in self.weights]

    def at(self, given: Any) -> tuple[Tensor, Tensor]:
        """The offset `(n, U)` and the matrix `(n, U, P)`, in float64."""
        if self._plain:
            inputs, u = self.predictor.inputs(given, torch.float64), self.predictor.event_shape
            each = torch.eye(u.numel(), dtype=torch.float64, device=inputs.device)
            slopes = (each[:, :, None] * inputs[:, None, None]).flatten(2)
            parts = {"weight": slopes, "bias": each.expand(len(inputs), -1, -1)}
            matrix = torch.cat([parts[name] for name in self.weights], 2)
            return matrix.new_zeros(matrix.shape[:2]), matrix
        with torch.enable_grad():
            outputs, free = self._outputs(given)
        return outputs.detach(), jacobian_of(outputs, free)[0].unflatten(0, outputs.shape)

    def read(self) -> Tensor:
        """θ for each of the B models of the predictor's batch, `(B, P)`."""
        parts = (w.read().reshape(-1, w.event_shape.numel()) for w in self.weights.values())
        return torch.cat(list(parts), 1).detach()

    def write(self, theta: Tensor) -> None:
        sizes = [weight.event_shape.numel() for weight in self.weights.values()]
        for weight, part in zip(
            self.weights.values(), theta.reshape(-1, self.width).split(sizes, 1)
        ):
            weight.write(part.reshape(weight.raw.shape))


def orthonormal_basis(matrix: Tensor) -> tuple[Tensor, bool]:
    """B, `(P, P)`, that makes the columns of `matrix @ B` orthonormal; and whether it makes all.

    `matrix` is `(n, U, P)`. A column that follows from those before it is only scaled, and so stays
    collinear. A shifted covariate does not follow from the intercept: its variation is what counts.
    """
    flat, p = matrix.flatten(0, 1), matrix.shape[-1]
    lengths = flat.square().sum(0).sqrt()
    variation = (matrix - matrix.mean(0)).square().sum((0, 1)).sqrt()
    factor = torch.linalg.qr(torch.constant_pad_nd(flat, (0, 0, 0, max(0, p - len(flat)))), "r").R
    own = factor.diagonal().abs() > (_COLLINEAR * variation).maximum(_ROUNDING * lengths)
    basis, kept = (1 / lengths.where(lengths > 0, 1.0)).diag(), own.nonzero()
    factor = factor if len(kept) == p else torch.linalg.qr(factor[:, own], "r").R
    identity = torch.eye(len(kept), dtype=flat.dtype, device=flat.device)
    basis[kept, kept.T] = torch.linalg.solve_triangular(factor, identity, upper=True)
    return basis, len(kept) == p
