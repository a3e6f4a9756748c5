"""A start for a module's weights that is safe whatever the units of its covariates."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..numerics import finite
from .gauss_newton import Basis, Linearized, layer_inputs
from .information import probe

if TYPE_CHECKING:
    from .predictor import Predictor, Weight

__all__ = ["regress", "start_module"]

# Linear layers, with those of their weights that a start may set.
Layers = dict[nn.Module, dict[str, "Weight"]]

_GAUSS_NEWTON_STEPS = 8
# On standardised covariates, torch's own draws leave the hidden units nearly linear and alike.
_GAIN = 3.0


def _is_untrained(layer: nn.Module) -> bool:
    """Whether a linear layer has a bias of 0, or lies within ±1/√in_features, as torch draws it."""
    if not isinstance(layer, nn.Linear):
        return False
    if layer.bias is not None and not layer.bias.any():
        return True
    bound = 1.001 * layer.weight.shape[-1] ** -0.5
    return all(bool((p.abs() <= bound).all()) for p in layer.parameters(recurse=False))


def _standardize(predictor: Predictor, given: Tensor, layers: Layers) -> None:
    """Fold the covariates' means and scales into those of the layers that read them."""
    seen: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, inputs: Tensor) -> None:
        if not inputs.requires_grad and "weight" in layers.get(layer, ()):
            seen.setdefault(layer, inputs.double())

    with torch.enable_grad(), layer_inputs(predictor.module, keep):
        predictor(given)
    for layer, inputs in seen.items():
        weight, bias = layers[layer]["weight"], layers[layer].get("bias")
        mean = inputs.mean(0) * (bias is not None)
        scale = (inputs - mean).square().mean(0).sqrt()
        constant = scale <= torch.finfo(predictor.dtype).eps * mean.abs()
        weight.write(_GAIN * weight.read() / scale.where(~constant, mean.abs().clamp_min(1.0)))
        if bias is not None:
            bias.write(_GAIN * bias.read() - weight.read() @ mean)


def _direct(predictor: Predictor, given: Tensor, weights: list[Weight]) -> list[Weight]:
    """The weights that move the outputs even while all are 0, as a last layer's bias does."""
    before = [weight.read() for weight in weights]
    for weight, value in zip(weights, before):
        weight.write(torch.zeros_like(value))
    at_zero = Linearized(predictor, given, weights)
    squares = probe(at_zero.outputs, torch.ones_like(at_zero.outputs), at_zero.parameters)
    for weight, value in zip(weights, before):
        weight.write(value)
    if not at_zero.outputs.isfinite().all():
        return []
    return [weight for weight, square in zip(weights, squares) if finite(square).any()]


def _each(models: Tensor, like: Tensor) -> Tensor:
    return models.view(models.shape + (1,) * (like.ndim - models.ndim))


def _least_squares(
    predictor: Predictor, given: Tensor, target: Tensor, weights: list[Weight], shares: Any = None
) -> None:
    """Least squares of the outputs on the target, by Gauss-Newton steps that are kept if good."""
    kept = [weight.read() for weight in weights]
    best = kept[0].new_full(predictor.batch_shape, torch.inf)
    roots = target.new_ones(()) if shares is None else shares.sqrt().unsqueeze(-1)
    points, exact = kept, False
    for _ in range(_GAUSS_NEWTON_STEPS):
        linearized = Linearized(predictor, given, weights)
        outputs = linearized.outputs.detach()
        factors = roots.where(target == target, 0.0).expand_as(outputs).flatten(-2).unsqueeze(-1)
        residuals = (target.nan_to_num(0.0) - outputs).flatten(-2).unsqueeze(-1) * factors
        better = (error := residuals.square().mean((-2, -1))) < best
        best = error.where(better, best)
        kept = [new.where(_each(better, new), old) for new, old in zip(points, kept)]
        if exact or not (found := linearized.jacobian()):
            break
        (q, root, _), exact = (
            Basis.of((found[0] * factors).to(predictor.dtype), predictor.dtype),
            found[1],
        )
        step = torch.linalg.solve_triangular(root, q.mT @ finite(residuals), upper=True)
        steps = (step[..., 0] / residuals.shape[-2]).split(list(linearized.widths.values()), -1)
        points = [
            (new + step.reshape(new.shape)).where(_each(better, new), old.lerp(new, 0.25))
            for new, old, step in zip(points, kept, steps)
        ]
        for weight, point in zip(weights, points):
            weight.write(point)
    for weight, value in zip(weights, kept):
        weight.write(value)


def _is_affine(predictor: Predictor, given: Tensor, weights: list[Weight]) -> bool:
    """Whether it is small, and its outputs are affine in the weights."""
    linearized = Linearized(predictor, given, weights)
    return bool((found := linearized.is_small and linearized.jacobian()) and found[1])


def regress(
    predictor: Predictor, given: Tensor, y: Tensor, shares: Tensor, weights: list[Weight]
) -> None:
    """Weighted least squares, if the outputs are affine in the weights."""
    if _is_affine(predictor, given, weights):
        _least_squares(predictor, given, y.double(), weights, shares)


def start_module(predictor: Predictor, given: Tensor, value: Tensor, weights: list[Weight]) -> None:
    """Make a module's outputs about constant on the rows `given`, at `value`, `(*batch, *event)`.

    If they are affine in its weights, any of `weights` may change. Otherwise only those of
    untrained linear layers do: a first one is scaled to its inputs, and a last one starts flat.
    """
    layers: Layers = {
        layer: {name: w for name, w in predictor.weights_of(layer).items() if w in weights}
        for layer in filter(_is_untrained, predictor.module.modules())
    }
    if not _is_affine(predictor, given, weights):
        weights = [weight for own in layers.values() for weight in own.values()]
    if not weights:
        return
    direct = _direct(predictor, given, weights)
    last = [own for own in layers.values() if any(weight in direct for weight in own.values())]
    _standardize(predictor, given, {k: own for k, own in layers.items() if own not in last})
    for weight in {*direct, *(weight for own in last for weight in own.values())}:
        weight.write(torch.zeros_like(weight.raw))
    if direct and not Linearized(predictor, given, direct).is_small:
        direct = [weight for weight in direct if len(weight.event_shape) == 1]
    if direct and Linearized(predictor, given, direct).is_small:
        _least_squares(
            predictor, given, value.reshape(*predictor.batch_shape, 1, -1).double(), direct
        )
