"""What a class of `torch.distributions` says of its arguments and its support."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, TransformedDistribution, constraints

__all__ = [
    "arguments_of",
    "base_of",
    "construct",
    "ends_of",
    "is_factored",
    "is_real",
    "learned_arguments",
    "method_of",
]

# Of these sets of arguments a constructor takes one.
_ALTERNATIVES = (("probs", "logits"), ("scale_tril", "covariance_matrix", "precision_matrix"))
_VARIADIC = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL


def base_of(constraint: Any) -> Any:
    """The constraint on each entry, of one that only groups entries."""
    return getattr(constraint, "base_constraint", constraint)


def is_real(constraint: Any) -> bool:
    return isinstance(base_of(constraint), type(constraints.real))


def is_factored(constraint: Any) -> bool:
    """Whether torch maps onto it from a lower triangle that has logs on its diagonal."""
    kinds = type(constraints.lower_cholesky), type(constraints.positive_definite)
    return isinstance(constraint, kinds)


def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(kind.__init__).parameters.items())[1:])


@functools.cache
def _takes(kind: Any, name: str) -> bool:
    parameters = _parameters(kind)
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def construct(kind: Any, arguments: dict[str, Any]) -> Any:
    """An instance that does not check its values, if the class lets that be turned off."""
    return kind(**arguments, **({"validate_args": False} if _takes(kind, "validate_args") else {}))


def _declared(kind: Any, size: int) -> dict[str, Any]:
    """The constraint on each argument; `dependent` where another argument bounds it."""
    declared: Any = kind.arg_constraints
    if isinstance(declared, dict):
        return declared
    if declared is Distribution.arg_constraints:
        return {}
    marker = torch.zeros((), device="cpu")
    instance = SimpleNamespace(**dict.fromkeys(_parameters(kind), marker), event_shape=(size, size))
    return {
        name: constraints.dependent if any(v is marker for v in vars(one).values()) else one
        for name, one in declared.fget(instance).items()
    }


def _unchosen(names: Any, given: Any) -> set[str]:
    """The other forms of an argument, beside the one that is given or else comes first."""
    others: set[str] = set()
    for group in _ALTERNATIVES:
        forms = [name for name in group if name in names]
        chosen = [name for name in forms if name in given] or forms[:1]
        if len(chosen) > 1:
            raise ValueError(f"Give {chosen[0]} or {chosen[1]}, not both.")
        others |= set(forms) - set(chosen)
    return others


def learned_arguments(kind: Any, values: dict[str, Any], size: int) -> dict[str, Any]:
    """The constraints on the continuous arguments. `size` is the side of a matrix event."""
    name = kind.__name__
    declared = {k: v for k, v in _declared(kind, size).items() if _takes(kind, k)}
    unchosen = _unchosen(declared, values)
    learned = {
        k: v
        for k, v in declared.items()
        if k not in unchosen and (constraints.is_dependent(v) or not v.is_discrete)
    }
    if not learned:
        raise TypeError(
            f"{name} declares no continuous argument in arg_constraints, so it has nothing to fit. "
            "If it only wraps other distributions, pass an instance of it."
        )
    if unknown := [k for k in values if not _takes(kind, k)]:
        raise TypeError(f"{name} takes no argument {unknown[0]!r}.")
    for k, parameter in _parameters(kind).items():
        needed = parameter.kind not in _VARIADIC and parameter.default is parameter.empty
        if needed and k not in learned | values:
            raise TypeError(f"{name} needs {k}=, which is a constant and is not fitted.")
    return learned


def arguments_of(instance: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that would build it again, apart from those that are `given`."""
    kind: Any = type(instance)
    found = {}
    parameters = _parameters(kind)
    names = [*parameters, *(name for name in instance.arg_constraints if _takes(kind, name))]
    for name in dict.fromkeys(names):
        if name == "validate_args" or name in given or name in _unchosen(names, given):
            continue
        for attribute in (name, f"_{name}"):
            if hasattr(instance, attribute):
                value = getattr(instance, attribute)
                found[name] = value.detach() if isinstance(value, Tensor) else value
                break
        else:
            if name in parameters and parameters[name].kind not in _VARIADIC:
                raise TypeError(f"This {kind.__name__} does not keep its {name}. Pass {name}= too.")
    return found


def ends_of(distribution: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The bounds of a support of single numbers, which are infinite where it has none."""
    if type(distribution).support is TransformedDistribution.support:
        # torch reports the last transform's range, whatever part of it the base reaches.
        low, high = ends_of(distribution.base_dist, like)
        for transform in distribution.transforms:
            ends = torch.stack(torch.broadcast_tensors(low, high, like)[:2])
            with torch.no_grad():
                plain = transform(ends)
            moves = ends.isfinite() & plain.isfinite()
            low, high = transform(ends.where(moves, 0.5)).where(moves, plain).sort(0).values
        return low, high
    support = base_of(distribution.support)
    low, high = (
        torch.as_tensor(getattr(support, name, default), dtype=like.dtype, device=like.device)
        for name, default in (("lower_bound", -torch.inf), ("upper_bound", torch.inf))
    )
    return low, high


def _pareto_hazard(distribution: Any, x: Tensor) -> Tensor:
    """log(1 + ξ z) / ξ, with a gradient by ξ at 0 too."""
    z = (x - distribution.loc) / distribution.scale
    w = distribution.concentration * z
    small = w.abs() < 1e-6
    return z * (1 - w / 2 + w * w / 3).where(small, w.log1p() / w.where(~small, 1.0))


def _pareto_log_prob(distribution: Any, x: Tensor) -> Tensor:
    hazard = _pareto_hazard(distribution, x)
    return -distribution.scale.log() - (1 + distribution.concentration) * hazard


def _kumaraswamy_log_prob(distribution: Any, x: Tensor) -> Tensor:
    a, b = distribution.concentration1, distribution.concentration0
    return (a * b).log() + (a - 1) * x.log() + (b - 1) * (-(x**a)).log1p()


def _weibull_log_prob(distribution: Any, x: Tensor) -> Tensor:
    log_hazard = distribution.concentration * (x / distribution.scale).log()
    return distribution.concentration.log() - x.log() + log_hazard - log_hazard.exp()


# torch's generalised Pareto raises in float64. The other two take a power of x that underflows.
_MENDED: dict[tuple[str, str], Callable[[Any, Tensor], Tensor]] = {
    ("GeneralizedPareto", "log_prob"): _pareto_log_prob,
    ("GeneralizedPareto", "cdf"): lambda one, x: -(-_pareto_hazard(one, x)).expm1(),
    ("Kumaraswamy", "log_prob"): _kumaraswamy_log_prob,
    ("Weibull", "log_prob"): _weibull_log_prob,
}


def method_of(distribution: Any, name: str, x: Tensor) -> Tensor:
    """Its `log_prob` or `cdf` at x."""
    method = getattr(type(distribution), name)
    own = next(kind for kind in type(distribution).__mro__ if kind.__module__.startswith("torch."))
    if method is getattr(own, name):  # no subclass overrides it
        method = _MENDED.get((own.__name__, name), method)
    return method(distribution, x)
