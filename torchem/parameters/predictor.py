"""A module in place of a value."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..kernels import times_rows
from ..numerics import finite
from .constraints import Constraint, Simplex
from .information import Diagonal, Joint, probe
from .slot import Placement, Slot

__all__ = ["Predictor", "Weight", "output_size"]

# Beyond this many numbers, a linear map's outputs share one Gram matrix.
_GRAM_NUMBERS = 1 << 17


def _takes_input(module: nn.Module) -> bool:
    return bool(inspect.signature(module.forward).parameters)


def output_size(module: nn.Module) -> int | None:
    """The numbers that a module gives for one row, where its layers show it."""
    if not _takes_input(module):
        return module().numel()
    if isinstance(module, nn.Sequential):
        weighted = [layer for layer in module if next(layer.parameters(), None) is not None]
        return output_size(weighted[-1]) if weighted else None
    return getattr(module, "out_features", getattr(module, "embedding_dim", None))


class Weight(Slot):
    """A handle on one Parameter of a user's module, which stays that module's own.

    In a batch of models the Parameter gains the batch axes in front.
    """

    def __init__(self, module: nn.Module, name: str, linear: bool, n_redundant: int) -> None:
        nn.Module.__init__(self)
        parameter = module.get_parameter(name)
        every = module.named_parameters(remove_duplicate=False)
        # In a tuple, so that the module is registered once, by its Predictor.
        self._home = module, [path for path, other in every if other is parameter]
        self.constraint, self.event_shape, self.edge = Constraint(), parameter.shape, None
        self.linear, self.n_redundant, self.tied = linear, n_redundant, False
        self._given, self._follows_data = True, False
        self._start = self.read().detach().cpu() if linear else None

    @property
    def raw(self) -> nn.Parameter:  # type: ignore[override]
        # Not get_parameter, which refuses the plain tensors of a functional call.
        return functools.reduce(getattr, self._home[1][0].split("."), self._home[0])  # type: ignore[return-value]

    def _hold(self, parameter: nn.Parameter) -> None:
        module, paths = self._home
        for path in paths:
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, parameter)

    def place(self, dtype: torch.dtype, device: torch.device, chosen: bool = False) -> None:
        self._home[0].to(device, dtype)

    def n_free(self) -> int:
        return 0 if self.frozen else self.raw.numel() - self.batch_shape.numel() * self.n_redundant

    @property
    def is_doubtful(self) -> bool:
        """Whether it is a linear map as it was given, which may or may not have been trained."""
        return self._given and not self.frozen and self.untouched

    def doubt(self, doubted: bool) -> None:
        """Let the start replace the values of a linear map that has not been trained here."""
        if self.linear:
            self._given = not doubted
            self.remember(self.read().detach().cpu())


class Predictor(nn.Module):
    """A module that gives a parameter from each row's covariates, or from nothing.

    Attributes:
        keyword: what the module returns: the value, or if `returns_raw` its raw form.
        linear: whether the raw form is an affine map of the covariates.
        exact: whether that map is taken in float64, as unscaled covariates need.
    """

    exact = True

    def __init__(
        self,
        module: nn.Module,
        keyword: str,
        returns_raw: bool,
        constraint: Constraint,
        batch_shape: torch.Size,
        event_shape: tuple[int, ...],
        placement: Placement,
    ) -> None:
        super().__init__()
        if next(module.parameters(), None) is None:
            raise ValueError(f"The module for {keyword} has no parameters. Pass a value instead.")
        self.module: Any = module.to(placement.device, placement.dtype)
        self.keyword, self.constraint, self.event_shape = (
            keyword,
            constraint,
            torch.Size(event_shape),
        )
        self.returns_raw = returns_raw or type(constraint) is Constraint
        self.conditional = _takes_input(module)
        self.linear = type(module) is nn.Linear and self.returns_raw
        self.linear &= output_size(module) == self.event_shape.numel()
        self.looks_up = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
        # A shift of all of a softmax's logits changes nothing.
        shifts = self.linear and isinstance(constraint, Simplex)
        self.weights = {
            name: Weight(module, name, self.linear, shifts * value.numel() // event_shape[-1])
            for name, value in module.named_parameters()
        }
        for size in reversed(batch_shape):
            self.insert_axis(0, size, self.batch_shape, size > 1, None)

    @property
    def batch_shape(self) -> torch.Size:
        return next(iter(self.weights.values())).batch_shape

    def inputs(self, given: Tensor, dtype: torch.dtype) -> Tensor:
        """Covariates as the module takes them. Only an embedding takes integers."""
        if self.looks_up and not given.is_floating_point():
            return given.long()
        given = (given if given.ndim > 1 else given[:, None]).to(dtype)
        if self.linear and given.shape[1:] != self.weights["weight"].event_shape[1:]:
            raise ValueError(
                f"Each row of given has shape {tuple(given.shape[1:])}, but the module for "
                f"{self.keyword} takes {self.module.in_features} covariate(s)."
            )
        return given

    def affine(self) -> tuple[Tensor, Tensor]:
        """A linear module's slope `(*batch, U, G)` and intercept `(*batch, U)`, in float64."""
        slope, bias = self.weights["weight"].read(), self.weights.get("bias")
        return slope, slope.new_zeros(slope.shape[:-1]) if bias is None else bias.read()

    def outputs(self, given: Any) -> Tensor:
        """Of a linear module, `(*batch, U, n)`."""
        if self.exact:
            slope, intercept = self.affine()
            return times_rows(slope, self.inputs(given, given.dtype)) + intercept.unsqueeze(-1)
        slope, intercept = self.module.weight, self.module.bias
        flat = torch.addmm(
            intercept.reshape(-1, 1), slope.flatten(0, -2), self.inputs(given, slope.dtype).T
        )
        return flat.unflatten(0, intercept.shape)

    def forward(self, given: Tensor | None, precision: torch.dtype = torch.float64) -> Tensor:
        """The raw values, `(*batch, n, *event)`; n is 1 with no covariates."""
        if self.linear:
            return self.outputs(given).type(precision).mT.unflatten(-1, self.event_shape)
        batch, dtype = self.batch_shape, next(self.module.parameters()).dtype
        arguments = (self.inputs(given, dtype),) if self.conditional and given is not None else ()
        if batch:
            stacks = [w.raw.flatten(0, len(batch) - 1).unbind() for w in self.weights.values()]
            copies = (dict(zip(self.weights, values)) for values in zip(*stacks))
            output = torch.stack([functional_call(self.module, one, arguments) for one in copies])
        else:
            output = self.module(*arguments)
        n, size = len(arguments[0]) if arguments else 1, self.event_shape.numel()
        if output.numel() not in (batch.numel() * n * size, batch.numel() * n):
            raise ValueError(
                f"The module for {self.keyword} returned {tuple(output.shape[bool(batch) :])} "
                f"for {n} row(s), but each needs {size} number(s). Set n_features to match it."
            )
        output = (
            output.type(precision).reshape(*batch, n, -1 if n else size).expand(*batch, n, size)
        )
        output = output.unflatten(-1, self.event_shape)
        return output if self.returns_raw else self.constraint.to_raw(output)

    def insert_axis(
        self,
        position: int,
        size: int,
        batch_shape: torch.Size,
        afresh: bool,
        generator: torch.Generator | None,
    ) -> None:
        """As `Slot.insert_axis`. Fresh copies are drawn by the layers' own `reset_parameters`."""
        shape = (*batch_shape[:position], size, *batch_shape[position:])
        free = {name: weight for name, weight in self.weights.items() if not weight.frozen}
        doubted = [weight for weight in free.values() if afresh or weight.is_placeholder]
        for weight in self.weights.values():
            weight.rearrange(
                lambda t: (
                    t.unsqueeze(position).expand(*shape, *t.shape[len(batch_shape) :]).contiguous()
                )
            )
        if afresh:
            self._redraw(free, generator)
        for weight in doubted:
            weight.doubt(True)

    @torch.no_grad()
    def _redraw(self, weights: dict[str, Weight], generator: torch.Generator | None) -> None:
        template = copy.deepcopy(self.module).cpu()
        values = {name: template.get_parameter(name) for name in self.weights}
        firsts = {
            name: value.data.flatten(0, len(self.batch_shape) - 1)[0]
            for name, value in values.items()
        }
        seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for index in range(self.batch_shape.numel()):
                for name, first in firsts.items():  # for those that no layer resets
                    values[name].data = first + 0.1 * torch.randn_like(first)
                for layer in template.modules():
                    getattr(layer, "reset_parameters", lambda: None)()
                for name, weight in weights.items():
                    weight.raw.view(-1, *weight.event_shape)[index].copy_(values[name])

    def start_at(self, raw: Tensor, requested: Container[Slot]) -> None:
        """Make a linear module constant, at raw values `(*batch, *event)`."""
        for name, weight in self.weights.items():
            if weight in requested:
                shape = weight.raw.shape
                weight.write(raw.reshape(shape) if name == "bias" else raw.new_zeros(shape))

    def information(
        self, given: Tensor | None, curvature: Tensor, memo: dict[Any, Any]
    ) -> dict[Slot, Any]:
        """Gauss-Newton, from the information in each row's raw values, `(*batch, n, *event)`."""
        curvature = curvature.flatten(-len(self.event_shape))
        if self.linear:
            if self not in memo:
                memo[self] = self._design(given)
            joint = self._of_affine(curvature.mT, *memo[self])
            return dict.fromkeys(self.weights.values(), joint)
        if self not in memo:
            free = [weight for weight in self.weights.values() if not weight.frozen]
            with torch.enable_grad():
                outputs = self(given).flatten(-len(self.event_shape))
            curvature = curvature if self.conditional else curvature.sum(-2, keepdim=True)
            squares = probe(outputs, curvature, [weight.raw for weight in free]) if free else []
            # Units that no row activates yet must not leap.
            memo[self] = {
                weight: Diagonal(square + 0.01 * self._typical(square, weight), 1.0)
                for weight, square in zip(free, squares)
            }
        return memo[self]

    @staticmethod
    def _typical(square: Tensor, weight: Weight) -> Tensor:
        typical = square.reshape(*weight.batch_shape, -1).median(-1).values
        return typical.view(typical.shape + (1,) * len(weight.event_shape))

    def _design(self, given: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The covariates with any column of ones, their mean products, and a ridge."""
        design = torch.constant_pad_nd(
            self.inputs(given, torch.float64), (0, len(self.weights) - 1), 1.0
        )
        gauge = design.T @ design / len(design)
        # A covariate that is 0 throughout the sample is taken to be a rare indicator.
        rare = (gauge.diagonal() == 0).diag() / len(design)
        return design, gauge + rare, 1e-8 * gauge + rare

    def _of_affine(self, weights: Tensor, design: Tensor, gauge: Tensor, ridge: Tensor) -> Joint:
        """`weights` is `(*batch, U, n)`."""
        total, p = weights.sum(-1, keepdim=True), design.shape[1]
        shares = finite(weights / total)
        if weights.shape[-2] * p * p > _GRAM_NUMBERS:
            shares = shares.mean(-2, keepdim=True)
        parts = shares.flatten(0, -2).split(max(1, (1 << 20) // design.numel()))
        matrix = torch.cat([(design.T * part[:, None]) @ design for part in parts])
        matrix = matrix.view(*shares.shape[:-1], p, p) + ridge
        widths = dict(zip(self.weights.values(), (self.module.in_features, 1)))
        longest = 2 * self.constraint.longest_step
        return Joint(widths, total.shape[:-1], matrix, total.clamp_min(1e-300), longest, gauge)
