"""The information in a module's weights: G = Σᵢ Jᵢᵀ cᵢ Jᵢ.

Jᵢ is the Jacobian of row i's outputs by the weights, and cᵢ the information in those outputs. A
small module gets all of G. A large one gets a block for each unit of a linear layer, and a
diagonal elsewhere. Either way a step does not depend on the covariates' units or origins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..numerics import finite, may_hold
from .information import Diagonal, Factored, probe

if TYPE_CHECKING:
    from .predictor import Predictor, Weight

__all__ = ["Basis", "Linearized", "information_of", "jacobian_of", "layer_inputs"]

# A small module has at most this many free weights, and numbers in its Jacobian.
_SMALL_WEIGHTS, _JACOBIAN_NUMBERS = 256, 1 << 24
# Beyond this many numbers, a linear map's outputs share one Gram matrix.
_GRAM_NUMBERS = 1 << 17
# A network's G is singular, so this fraction of its blocks is added (Levenberg-Marquardt).
_DAMPING = 0.03
# Hidden units are nearly collinear, so their inputs get this ridge, in standard deviations.
_LAYER_RIDGE = 0.2
# A hidden unit has next to no information while the weights after it are small, yet its input
# must not leap. So it is taken to have this much more for each row.
_LEAST_HIDDEN = 0.1
# A column is collinear if the others leave this fraction of its deviation: in float32, in float64.
_COLLINEAR = 1e-4, 1e-7
# Wider layers get a diagonal, since their blocks would cost more than a pass.
_WIDEST_LAYER = 2048


class Basis(NamedTuple):
    """A design matrix `(*batch, n, P)` as Q R, in which Q's columns have a mean square of 1.

    A column that follows from those before it is given one more row of its own, so that R is
    invertible. Those rows, in Q's coordinates, are `extra`.
    """

    q: Tensor
    root: Tensor
    extra: Tensor

    @staticmethod
    def of(design: Tensor, dtype: torch.dtype, ridge: Tensor | None = None) -> Basis:
        """By QR, since a Gram matrix would square the condition number of a shifted column.

        `dtype` is that of the gradients. `ridge` gives each column a row of that length.
        """
        n, rounding, design = design.shape[-2], torch.finfo(design.dtype).eps, design.double()
        size = design.square().mean(-2).sqrt()
        rows = torch.zeros_like(size) if ridge is None else ridge
        root = torch.linalg.qr(torch.cat([design / n**0.5, rows.diag_embed()], -2), "r").R
        least = _COLLINEAR[dtype == torch.float64] * design.std(-2, correction=0)
        least = least + 4 * max(rounding, 1e-14) * size
        if may_hold(aliased := root.diagonal(dim1=-2, dim2=-1).abs() <= least):
            # One that is 0 throughout the sample is taken to be a rare indicator.
            added = size.where(size > 0, 1.0) * aliased / n**0.5
            root = torch.linalg.qr(torch.cat([root, added.diag_embed()], -2), "r").R
            rows = rows.hypot(added)
        q, extra = (
            torch.linalg.solve_triangular(root, part, upper=True, left=False)
            for part in (design, rows.diag_embed())
        )
        return Basis(q, root, extra)

    def weighted_root(self, weights: Tensor) -> Tensor:
        """The triangular root of the Gram matrix under weights `(*units, n)` that add to 1."""
        q, p = self.q, self.q.shape[-1]
        if q.ndim == 2:
            parts = weights.reshape(-1, len(q)).split(max(1, (1 << 20) // q.numel()))
            gram = torch.cat([(q.T * part[:, None]) @ q for part in parts])
        else:
            gram = (q.mT * weights.unsqueeze(-2)) @ q
        gram = gram.view(*weights.shape[:-1], p, p) + self.extra.mT @ self.extra
        gram.diagonal(dim1=-2, dim2=-1).add_(1e-8)
        return torch.linalg.cholesky_ex(gram, upper=True).L @ self.root


def _design(inputs: Tensor, layer: dict[str, Weight]) -> Tensor:
    """A linear layer's inputs and column of ones, as far as their weights are free."""
    columns = {"weight": inputs, "bias": torch.ones_like(inputs[..., :1])}
    return torch.cat([columns[name] for name in layer], -1).double()


def _widths(layer: dict[str, Weight]) -> dict[Any, int]:
    return {weight: weight.event_shape[1:].numel() for weight in layer.values()}


@contextmanager
def layer_inputs(module: nn.Module, see: Callable[[nn.Linear, Tensor], None]) -> Iterator[None]:
    """Call `see` with each plain linear layer and its inputs `(n, in_features)`, as they run."""

    def hook(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        for first in inputs[:1]:
            see(layer, first.reshape(-1, layer.in_features))

    with ExitStack() as stack:
        for layer in module.modules():
            if type(layer) is nn.Linear:
                stack.enter_context(layer.register_forward_pre_hook(hook))
        yield


@torch.enable_grad()
def jacobian_of(outputs: Tensor, parameters: list[Tensor]) -> tuple[Tensor, bool]:
    """Of outputs `(*batch, n, U)` by each model's own weights, `(*batch, n U, P)`.

    With whether it is constant. It differentiates a backward pass, so that the forward pass may
    be any code.
    """
    upstream, models = torch.zeros_like(outputs, requires_grad=True), outputs.shape[:-2].numel()
    pulled = torch.autograd.grad(
        outputs, parameters, upstream, create_graph=True, materialize_grads=True
    )
    flat = torch.cat([part.reshape(models, -1) for part in pulled], 1).sum(0)
    columns = torch.vmap(
        lambda unit: torch.autograd.grad(flat, upstream, unit, retain_graph=True)[0],
        out_dims=-1,
        chunk_size=64,
    )(torch.eye(len(flat), dtype=flat.dtype, device=flat.device))
    bends = torch.autograd.grad(flat.sum(), parameters, retain_graph=True, allow_unused=True)
    return finite(columns.flatten(-3, -2)), all(bend is None for bend in bends)


class Linearized:
    """A module's outputs `(*batch, n, U)` on some rows, and their derivatives by some weights.

    With `raw`, the outputs are turned into raw values.

    Attributes:
        inputs: what each linear layer saw, in each of its calls.
    """

    def __init__(
        self, predictor: Predictor, given: Tensor | None, weights: list[Weight], raw: bool = False
    ) -> None:
        self.weights, self.inputs = weights, {}  # type: list[Weight], dict[Any, list[Tensor]]
        self.parameters: list[Tensor] = [weight.raw for weight in weights]

        def keep(layer: nn.Module, inputs: Tensor) -> None:
            self.inputs.setdefault(layer, []).append(inputs)

        with torch.enable_grad(), layer_inputs(predictor.module, keep):
            outputs = predictor(given) if raw else predictor.call(given)
            self.outputs = outputs.flatten(-len(predictor.event_shape))
        self.widths: dict[Any, int] = {weight: weight.event_shape.numel() for weight in weights}

    @property
    def is_small(self) -> bool:
        count, batch = sum(self.widths.values()), self.outputs.shape[:-2]
        fits = count <= _SMALL_WEIGHTS and count * self.outputs.numel() <= _JACOBIAN_NUMBERS
        return fits and all(weight.batch_shape == batch for weight in self.weights)

    def jacobian(self) -> tuple[Tensor, bool] | None:
        """`(*batch, n U, P)`, and whether it is constant. None if the module cannot give it."""
        try:
            return jacobian_of(self.outputs, self.parameters)
        except RuntimeError:  # some layers, such as EmbeddingBag, have no second backward pass
            return None


def _positive(information: Tensor) -> Tensor:
    """A weight with no information has no gradient either, so any number will do."""
    return information.where(information > 0, 1.0)


def _inner_weights(predictor: Predictor, linearized: Linearized) -> set[Weight]:
    """Those of torch's other layers, such as convolutions, where they feed a last linear one."""
    if not linearized.inputs or not list(linearized.inputs.values())[-1][0].requires_grad:
        return set()
    layers = (one for one in predictor.module.modules() if one not in linearized.inputs)
    own = (one for one in layers if type(one).__module__.startswith("torch.nn."))
    inner = {parameter for layer in own for parameter in layer.parameters(recurse=False)}
    return {weight for weight in linearized.weights if weight.raw in inner}


def _blocks(
    predictor: Predictor, linearized: Linearized, diagonals: list[Tensor], least: Tensor
) -> dict[Weight, Any]:
    """From G's diagonal: each unit of a linear layer is a regression on the layer's inputs.

    `least`, `(*batch, 1)`, is added to the information in each hidden unit.
    """
    squares = dict(zip(linearized.weights, diagonals))
    result: dict[Weight, Any] = {}
    for layer, calls in linearized.inputs.items():
        own = {name: w for name, w in predictor.weights_of(layer).items() if w in squares}
        batch, sizes = linearized.outputs.shape[:-2], {len(call) for call in calls}
        # Each copy must have called it as often, on as many rows.
        alike = len(calls) % batch.numel() == 0 and len(sizes) == 1 and 0 not in sizes
        if not (own and alike) or layer.in_features > _WIDEST_LAYER:
            continue
        design = _design(finite(torch.cat(calls).detach()).view(*batch, -1, layer.in_features), own)
        variances = design.var(-2, correction=0)
        if calls[0].requires_grad:  # hidden units share a scale, and a nearly dead one may wake
            variances = variances + variances.mean(-1, keepdim=True)
        root = Basis.of(design, calls[0].dtype, _LAYER_RIDGE * variances.sqrt()).root
        root = root.unsqueeze(-3)
        units = torch.Size((*batch, layer.out_features))
        diagonal = torch.cat([squares[w].reshape(*units, -1) for w in own.values()], -1)
        scale = diagonal / root.square().sum(-2)
        scale = scale[..., -1:] if "bias" in own else scale.mean(-1, keepdim=True)
        # A unit that few rows activate must not leap.
        scale = (scale + scale.mean(-2, keepdim=True)) / 2
        skips = not calls[0].requires_grad and layer.out_features == linearized.outputs.shape[-1]
        hidden = layer is not list(linearized.inputs)[-1] and not skips
        scale = _positive(scale + least.unsqueeze(-1) * hidden)
        block = Factored(_widths(own), units, root, scale, torch.inf, root)
        result |= dict.fromkeys(own.values(), block)
    inner = _inner_weights(predictor, linearized)
    for weight, square in squares.items():
        if weight not in result:
            typical = square.reshape(*weight.batch_shape, -1).median(-1).values
            typical = typical.view(typical.shape + (1,) * len(weight.event_shape))
            if weight in inner and weight.batch_shape == least.shape[:-1]:
                square = square + least.view_as(typical)
            result[weight] = Diagonal(_positive(square + 0.01 * typical))
    return result


def _damping_root(blocks: dict[Weight, Any], widths: dict[Any, int], batch: torch.Size) -> Tensor:
    """A matrix B, `(*batch, P, P)`, for which Bᵀ B has the blocks on its diagonal."""
    count, ones = sum(widths.values()), (1,) * len(batch)
    identity = torch.eye(count, dtype=torch.float64, device=next(iter(widths)).raw.device)
    # B's columns are the blocks' roots applied to each coordinate vector, on the first axis.
    parts = dict(zip(widths, identity.split(list(widths.values()), 1)))
    columns: dict[int, Tensor] = {}
    for weight, block in blocks.items():
        if isinstance(block, Diagonal):
            own = parts[weight].reshape(count, *ones, *weight.event_shape)
            columns[id(block)] = own * block.information.sqrt()
        elif id(block) not in columns:
            by_unit = [parts[w].reshape(count, *ones, block.units[-1], -1) for w in block.widths]
            product = block.matrix @ torch.cat(by_unit, -1).unsqueeze(-1)
            columns[id(block)] = product[..., 0] * block.scale.sqrt()
    return torch.cat([one.reshape(count, *batch, -1) for one in columns.values()], -1).movedim(
        0, -1
    )


def _damped(
    predictor: Predictor, linearized: Linearized, weighted: Tensor, least: Tensor
) -> Factored:
    """A small network's G with its damping, from the Jacobian times the roots of the weights."""
    widths, batch = linearized.widths, weighted.shape[:-2]
    squares = weighted.square().sum(-2).split(list(widths.values()), -1)
    diagonals = [square.reshape(weight.raw.shape) for square, weight in zip(squares, widths)]
    blocks = _blocks(predictor, linearized, diagonals, least / _DAMPING)
    damping = _damping_root(blocks, widths, batch) * _DAMPING**0.5
    root = torch.linalg.qr(torch.cat([weighted, damping], -2), "r").R
    return Factored(widths, batch, root, torch.ones_like(least), torch.inf, root)


def _of_linear(predictor: Predictor, given: Any, curvature: Tensor, memo: dict[Any, Any]) -> Any:
    free = {name: weight for name, weight in predictor.weights.items() if not weight.frozen}
    if predictor not in memo:
        design = _design(predictor.inputs(given, torch.float64), free)
        memo[predictor] = Basis.of(design, predictor.dtype)
    basis, total = memo[predictor], curvature.sum(-2).unsqueeze(-1)
    weights = finite(curvature.mT / total)
    if weights.shape[-2] * basis.root.numel() > _GRAM_NUMBERS:
        weights = weights.mean(-2, keepdim=True)
    matrix, scale = basis.weighted_root(weights), total.clamp_min(1e-300)
    return Factored(
        _widths(free), total.shape[:-1], matrix, scale, predictor.longest_step, basis.root
    )


def information_of(
    predictor: Predictor,
    given: Tensor | None,
    curvature: Tensor,
    count: Tensor,
    memo: dict[Any, Any],
) -> dict[Any, Any]:
    """Of each free weight, from the information in each row's outputs, `(*batch, n, U)`.

    Each model has `count` rows. `memo` keeps what is slow to measure.
    """
    if not (free := [weight for weight in predictor.weights.values() if not weight.frozen]):
        return {}
    if predictor.linear:
        return dict.fromkeys(free, _of_linear(predictor, given, curvature, memo))
    curvature = curvature if predictor.conditional else curvature.sum(-2, keepdim=True)
    if isinstance(known := memo.get(predictor), dict):
        return known
    least = _LEAST_HIDDEN * count.unsqueeze(-1)
    if (basis := known) is None:
        linearized = Linearized(predictor, given, free, raw=True)
        if not (found := linearized.is_small and linearized.jacobian()):
            diagonals = probe(linearized.outputs, curvature, linearized.parameters)
            return memo.setdefault(predictor, _blocks(predictor, linearized, diagonals, least))
        jacobian, constant = found
        if not (constant or predictor.is_shallow):
            weighted = jacobian * curvature.flatten(-2).sqrt().unsqueeze(-1)
            block = _damped(predictor, linearized, weighted, least)
            return memo.setdefault(predictor, dict.fromkeys(free, block))
        basis = Basis.of(jacobian.to(predictor.dtype), predictor.dtype)
        if constant:
            memo[predictor] = basis
    total = curvature.sum((-2, -1)).unsqueeze(-1).clamp_min(1e-300)
    root, widths = (
        basis.weighted_root(curvature.flatten(-2) / total),
        {w: w.event_shape.numel() for w in free},
    )
    block = Factored(widths, total.shape[:-1], root, total, predictor.longest_step, basis.root)
    return dict.fromkeys(free, block)
