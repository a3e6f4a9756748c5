"""What scoring and sampling derive from the parameters, kept while those stay as they are.

A fitted model is often called again and again on few rows, and deriving its whiteners and
log-weights would take as long as the rows. Each call compares the parameters with copies, since a
write through `.data` or NumPy leaves no other trace.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from operator import is_
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .memory import leaves_of
from .numerics import is_traced

__all__ = ["derived", "keeping"]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Bytes of copies and results that one model may keep.
_ROOM = 32 << 20
_CONSTANTS = None, True, False, torch.float32, torch.float64


def _bytes(value: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves_of(value))


def _state(model: nn.Module) -> tuple[list[Any], list[Tensor]]:
    """Every module and attribute of a tree, and its tensors. `modules()` would name each."""
    modules: list[Any] = [model]
    objects, tensors = [], []
    for module in modules:
        if module is not None:
            modules += module._modules.values()
            objects += module.__dict__.values()
            tensors += module._parameters.values()
            tensors += module._buffers.values()
    return modules[1:] + objects, [tensor for tensor in tensors if tensor is not None]


def _suits(model: Any, tensors: list[Tensor]) -> bool:
    """Comparing on a device would wait for it, and a user's module may depend on anything."""
    dense = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
    small = dense and 4 * _bytes(tensors) <= _ROOM
    return small and not any(family.has_modules for family in model.families())


def _same(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == copy.dtype and tensor.equal(copy)


class _Kept:
    """Results by their function and the identities of its arguments, which `known` holds alive."""

    def __init__(self, model: nn.Module, objects: list[Any], tensors: list[Tensor]) -> None:
        self.objects, self.copies = objects, [tensor.detach().clone() for tensor in tensors]
        self.known = {id(one): one for one in _CONSTANTS} | dict.fromkeys(map(id, model.modules()))
        self.results: dict[tuple[Any, ...], Any] = {}
        self.room = _ROOM - _bytes(tensors)

    def holds(self, objects: list[Any], tensors: list[Tensor]) -> bool:
        return (
            (len(objects), len(tensors)) == (len(self.objects), len(self.copies))
            and all(map(is_, objects, self.objects))
            and all(map(_same, tensors, self.copies))
        )

    def call(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        key = function, *map(id, arguments)
        if key in self.results:
            return self.results[key]
        result = function(*arguments)
        if (
            all(id(one) in self.known for one in arguments)
            and (size := _bytes(result)) <= self.room
        ):
            self.room -= size
            self.results[key] = result
            parts: Any = result if type(result) is tuple else ()
            self.known |= {id(one): one for one in (result, *parts)}
        return result


_KEPT: ContextVar[_Kept | None] = ContextVar("kept", default=None)


def derived(function: F) -> F:
    """Mark a function of modules, flags, dtypes and other such results. Nothing may change one."""

    @wraps(function)
    def remembered(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not (kept := _KEPT.get()):
            return function(*arguments)
        return kept.call(function, arguments)

    return cast(F, remembered)


def keeping(model: Any, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that changes no parameter, with the model's `derived` results at hand."""
    if is_traced() or torch.is_grad_enabled() or model.conditional or _KEPT.get():
        return function(*arguments)
    place = vars(model).setdefault("_kept", [None])
    objects, tensors = _state(model)
    if not (place[0] and place[0].holds(objects, tensors)):
        place[0] = _Kept(model, objects, tensors) if _suits(model, tensors) else None
    token = _KEPT.set(place[0])
    try:
        return function(*arguments)
    finally:
        _KEPT.reset(token)
