"""A module in place of a value."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .._stored import predictor_from_0_2_4
from ..kernels import times_rows
from .constraints import Constraint, Simplex
from .gauss_newton import information_of
from .module_start import regress, start_module
from .slot import Placement, Slot

__all__ = ["Predictor", "Weight", "output_size"]

# A module with more weights starts as it is, since a copy of them would be large.
_MOST_RESTARTED = 1 << 20
# A network with more weights stays float32 for float64 data, since float64 would slow its fit.
_MOST_WIDENED = 1 << 12
# With one linear layer, or this many weights at most, a module is taken to have no hidden units.
_FEW_WEIGHTS = 16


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


class StackedLinear(nn.Linear):
    """The copies of a linear layer in one call, `(*batch, n, out_features)`.

    Hooks, parametrizations and adapters that are added later thus act on them all.
    """

    def forward(self, input: Tensor) -> Tensor:
        output = input @ self.weight.mT
        return output if self.bias is None else output + self.bias.unsqueeze(-2)


def _is_bare(module: nn.Module) -> bool:
    """Whether reading a linear layer's weights gives what calling it would."""
    if type(module) not in (nn.Linear, StackedLinear) or "forward" in module.__dict__:
        return False
    hooked = module._forward_hooks or module._forward_pre_hooks
    hooked = hooked or module._backward_hooks or module._backward_pre_hooks
    return not hooked and "weight" in module._parameters and "bias" in module._parameters


class Weight(Slot):
    """A handle on one Parameter of a user's module, which stays that module's own.

    In a batch of models the Parameter gains the batch axes in front.
    """

    def __init__(self, module: nn.Module, name: str, restarts: bool) -> None:
        nn.Module.__init__(self)
        parameter = module.get_parameter(name)
        every = module.named_parameters(remove_duplicate=False)
        # In a tuple, so that the module is registered once, by its Predictor.
        self._home = module, [path for path, other in every if other is parameter]
        self.constraint, self.event_shape, self.edge = Constraint(), parameter.shape, None
        self.n_redundant, self.tied = 0, False
        self._given, self._follows_data = True, False
        self._start = self.read().detach().cpu() if restarts else None

    @property
    def raw(self) -> nn.Parameter:  # type: ignore[override]
        # Not get_parameter, which refuses the plain tensors of a functional call.
        return functools.reduce(getattr, self._home[1][0].split("."), self._home[0])  # type: ignore[return-value]

    def _hold(self, parameter: nn.Parameter) -> None:
        module, paths = self._home
        for path in paths:
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, parameter)

    def place(
        self, dtype: torch.dtype, device: torch.device, chosen: bool = False, named: bool = False
    ) -> None:
        self.dtype_is_named |= named
        self._home[0].to(device, dtype)

    def n_free(self) -> int:
        return 0 if self.frozen else self.raw.numel() - self.batch_shape.numel() * self.n_redundant

    def leads_to(self, module: nn.Module, name: str) -> bool:
        return self._home[0] is module and self._home[1][0] == name

    @property
    def is_doubtful(self) -> bool:
        """Whether it is as it was given, which may or may not have been trained."""
        return self._given and not self.frozen and self.untouched

    @contextmanager
    def in_doubt(self) -> Iterator[None]:
        """A placeholder only for the time being, since the fit may yet fail and be undone."""
        self.forget()
        try:
            yield
        finally:
            self._given = True


class Predictor(nn.Module):
    """A module that gives a parameter from each row's covariates, or from nothing.

    Attributes:
        keyword: what the module returns: the value, or if `returns_raw` its raw form.
        exact: whether a linear layer's map is taken in float64, as unscaled covariates need.
    """

    exact, _is_repeated = True, False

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
        self.looks_up = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
        if isinstance(constraint, Simplex) and output_size(module) == 1:
            self._check_width(1, "1 number for each row")
        self._weights = {
            name: Weight(module, name, self._restarts) for name, _ in module.named_parameters()
        }
        # A shift of all of a softmax's logits changes nothing.
        for weight in self.last_layer() if isinstance(constraint, Simplex) else ():
            weight.n_redundant = weight.raw.numel() // event_shape[-1]
        for weight in self._weights.values():
            weight.dtype_is_named = placement.named
        for size in reversed(batch_shape):
            self.insert_axis(0, size, self.batch_shape, size > 1, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "weights" in state:
            predictor_from_0_2_4(self, StackedLinear)

    def _apply(self, *args: Any, **kwargs: Any) -> Predictor:
        for weight in self._weights.values():  # the user has called .to(), .float() or the like
            weight.dtype_is_named = True
        return super()._apply(*args, **kwargs)

    @property
    def linear(self) -> bool:
        """Whether the raw form is a plain linear layer's map, which need not be called."""
        module = self.module
        plain = self.returns_raw and _is_bare(module)
        return plain and module.out_features == self.event_shape.numel()

    @property
    def _size(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def _restarts(self) -> bool:
        """Whether a start may set its weights from the data."""
        return self.linear or (self.conditional and self._size <= _MOST_RESTARTED)

    @property
    def can_widen(self) -> bool:
        """Whether a fit in float64 would cost little more."""
        return self.exact and (self.linear or self._size <= _MOST_WIDENED)

    @property
    def is_shallow(self) -> bool:
        """Whether it has no hidden units, as in a generalised linear model."""
        if sum(weight.event_shape.numel() for weight in self.weights.values()) <= _FEW_WEIGHTS:
            return sum(isinstance(layer, nn.Linear) for layer in self.module.modules()) < 2
        return len({name.rpartition(".")[0] for name in self.weights}) == 1

    @property
    def longest_step(self) -> float:
        """How far a step may move the outputs, as a root mean square."""
        return 2 * self.constraint.longest_step

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    @property
    def weights(self) -> dict[str, Weight]:
        """The module's Parameters now: a user may wrap or reparametrize it at any time."""
        module, known = self.module, self._weights
        if _is_bare(module) and "weight" in known and known["weight"].leads_to(module, "weight"):
            return known
        names = [name for name, _ in module.named_parameters()]
        if len(names) != len(known) or not all(
            name in known and known[name].leads_to(module, name) for name in names
        ):
            if self._is_repeated and self._stack() is None:
                raise ValueError(
                    f"The module for {self.keyword} got other Parameters after it was repeated "
                    "for each component. Wrap or reparametrize it before you build the mixture."
                )
            self._weights = {name: Weight(module, name, False) for name in names}
        return self._weights

    def weights_of(self, layer: nn.Module) -> dict[str, Weight]:
        """A layer's own `weight` and `bias`, as far as they are Parameters."""
        handles = {id(weight.raw): weight for weight in self.weights.values()}
        own = {name: id(layer._parameters.get(name)) for name in ("weight", "bias")}
        return {name: handles[key] for name, key in own.items() if key in handles}

    def last_layer(self) -> list[Weight]:
        """The weights of a linear layer that gives the raw values, if the module ends in one."""
        layer = self.module
        while type(layer) is nn.Sequential:
            layer = layer[-1]
        whole = _is_bare(layer) and layer.out_features == self.event_shape.numel()
        return list(self.weights_of(layer).values()) if whole and self.returns_raw else []

    def _stack(self) -> StackedLinear | None:
        return next((one for one in self.module.modules() if isinstance(one, StackedLinear)), None)

    @property
    def batch_shape(self) -> torch.Size:
        if not self.linear and (stack := self._stack()) is not None:
            return stack.weight.shape[:-2]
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
        output = self.call(given, precision)
        return output if self.returns_raw else self.constraint.to_raw(output)

    def call(self, given: Tensor | None, precision: torch.dtype = torch.float64) -> Tensor:
        """What the module itself returns, in the shape of the raw values."""
        batch = self.batch_shape if self._is_repeated else torch.Size()
        takes_rows = self.conditional and given is not None
        arguments = (self.inputs(given, self.dtype),) if takes_rows else ()  # type: ignore[arg-type]
        if batch and self._stack() is None:
            weights = self.weights
            stacks = [w.raw.flatten(0, len(batch) - 1).unbind() for w in weights.values()]
            copies = (dict(zip(weights, values)) for values in zip(*stacks))
            output = torch.stack([functional_call(self.module, one, arguments) for one in copies])
        else:
            output = self.module(*arguments)
        n, size = len(arguments[0]) if arguments else 1, self.event_shape.numel()
        shown = f"{tuple(output.shape[-2:] if batch else output.shape)} for {n} row(s)"
        self._check_width(output.numel() / (batch.numel() * n) if n else size, shown)
        output = (
            output.type(precision).reshape(*batch, n, -1 if n else size).expand(*batch, n, size)
        )
        return output.unflatten(-1, self.event_shape)

    def _check_width(self, width: float, shown: str) -> None:
        """One number may stand for all columns, but not for all of a softmax's logits."""
        size = self.event_shape.numel()
        if isinstance(self.constraint, Simplex) and width != size:
            raise ValueError(
                f"The module for {self.keyword} returns {shown}, but each row needs {size}: one "
                f"for each of the {self.event_shape[-1]} choices, as in nn.Linear(..., {size})."
            )
        if width not in (1, size):
            raise ValueError(
                f"The module for {self.keyword} returned {shown}, but each needs {size} "
                "number(s). Set n_features to match it."
            )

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
        if not self.can_repeat:
            raise ValueError(
                f"The module for {self.keyword} was reparametrized after it was repeated for each "
                "component, so it cannot be repeated again, as restarts and the bootstrap need."
            )
        free = {name: weight for name, weight in self.weights.items() if not weight.frozen}
        doubted = [weight for weight in free.values() if afresh or weight.is_placeholder]
        restarts, self._is_repeated = self._restarts, True
        if self.linear:
            self.module.__class__ = StackedLinear
        for weight in self.weights.values():
            weight.rearrange(
                lambda t: (
                    t.unsqueeze(position).expand(*shape, *t.shape[len(batch_shape) :]).contiguous()
                )
            )
        if afresh:
            self._redraw(free, generator)
        for weight in doubted if restarts else ():
            weight.forget()

    @property
    def can_repeat(self) -> bool:
        batch = self.batch_shape
        return all(weight.batch_shape == batch for weight in self.weights.values())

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

    def start_at(self, raw: Tensor, requested: Container[Slot], given: Any) -> None:
        """Make the module constant on the rows `given`, at raw values `(*batch, *event)`."""
        wanted = {name: weight for name, weight in self.weights.items() if weight in requested}
        if self.linear:
            for name, weight in wanted.items():
                shape = weight.raw.shape
                weight.write(raw.reshape(shape) if name == "bias" else raw.new_zeros(shape))
        elif wanted and self.conditional:
            with torch.inference_mode(False), torch.no_grad():
                target = raw if self.returns_raw else self.constraint.to_value(raw)
                start_module(self, given.clone(), target, list(wanted.values()))

    def regress(self, given: Any, y: Tensor, shares: Tensor, requested: Container[Slot]) -> None:
        """Weighted least squares of `y`, `(n, U)`, if it is small and affine in its weights."""
        if wanted := [weight for weight in self.weights.values() if weight in requested]:
            with torch.inference_mode(False), torch.no_grad():
                regress(self, given.clone(), y, shares, wanted)

    def information(
        self, given: Tensor | None, curvature: Tensor, count: Tensor, memo: dict[Any, Any]
    ) -> dict[Slot, Any]:
        """Gauss-Newton, from the information in each row's raw values, `(*batch, n, *event)`."""
        return information_of(self, given, curvature.flatten(-len(self.event_shape)), count, memo)
