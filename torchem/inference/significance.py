"""Likelihood-ratio, Wald and score tests."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..families.arguments import resolve_size
from ..model import Model
from .bootstrap import all_rows, seeded
from .chart import working_copy
from .comparison import comparable, with_lags_of
from .errors import Function, infer
from .information import inverse
from .likelihood import Likelihood, dataset_of
from .refits import as_data, refit, replicates_at_once, split_keywords, total_of
from .simulation import draw_like, unit_weights

__all__ = ["Significance", "likelihood_ratio_test", "score_test", "wald_test"]

_METHODS = ("auto", "chi2", "bootstrap")
# For the larger model of each bootstrap replicate, whose statistic needs only a few digits.
_REPLICATE_OPTIONS = {"restarts": 3, "tol": 0.01, "max_iter": 300}


@dataclass(frozen=True)
class Significance:
    """A test's result. For a batch of models, `statistic` and `p_value` are tensors."""

    statistic: Any
    df: int
    p_value: Any
    method: str = "chi2"


def _chi_squared(statistic: Tensor, df: int) -> Significance:
    statistic = statistic.detach().clamp_min(0).cpu()
    tail = torch.special.gammaincc(torch.full_like(statistic, df / 2), statistic / 2)
    return (
        Significance(statistic, df, tail)
        if statistic.ndim
        else Significance(statistic.item(), df, tail.item())
    )


def _maximized(model: Model, data: Any, aligned: dict[str, Any], **options: Any) -> Tensor:
    """The log-likelihood after a fit, in place, of whatever is not frozen."""
    if all(slot.frozen for slot in model.find()):
        return total_of(model, dataset_of(model, data, aligned)).cpu()
    return refit(model, data, **aligned, **options).log_likelihood


def _fitted(
    model: Model, x: Any, aligned: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, Tensor]:
    work = copy.deepcopy(model).double()
    total = _maximized(work, x, aligned, **options)
    return work, total


def _like_for_like(
    null: Any, alternative: Any, rows: Rows, theirs: Rows, count: int, options: Any, seed: Any
) -> float:
    """The data is one more group beside the draws, so one search gives every statistic.

    `rows` is the data as the null reads it, and `theirs` as the alternative does.
    """
    generator, statistics = seeded(seed, null.device), []
    chance = torch.Generator().manual_seed(generator.initial_seed())
    for done in range(0, count, size := replicates_at_once(alternative, rows)):
        drawn: Any = draw_like(null, rows, some := min(size, count - done), generator)
        if not done:
            drawn, some = (
                Rows.join([rows.but(groups=drawn.groups[: len(rows)] - 1), drawn]),
                some + 1,
            )
            drawn.groups += 1
        own = with_lags_of(alternative, drawn.x, theirs)
        small = _maximized(null.replicas(some, True, chance), as_data(drawn), {}, **options)
        large = _maximized(alternative.replicas(some, True, chance), as_data(own), {}, **options)
        statistics.append((large - small).clamp_min(0))
    every = torch.cat(statistics)
    return (every >= every[0]).double().mean().item()


@torch.inference_mode(False)
@torch.no_grad()
def likelihood_ratio_test(
    null: Model,
    alternative: Model,
    x: Any,
    *,
    method: str = "auto",
    n_bootstrap: int = 199,
    null_given: Any = None,
    seed: int | None = None,
    **keywords: Any,
) -> Significance:
    """Whether a model that is nested in another fits significantly worse. It fits copies of both.

    The statistic is twice the gain in log-likelihood. "auto" refers it to chi-squared, unless the
    numbers of components or states differ: that limit then fails, so it simulates from the null.
    `null_given` holds the null's covariates, if it has others than `given`. Models of different
    `lags` both score the steps after the larger number. A probability is not tested against a
    density.

    >>> import torchem as te
    >>> fair = te.Bernoulli(probs=0.5).freeze()
    >>> result = likelihood_ratio_test(fair, te.Bernoulli(), [1] * 8 + [0] * 2)
    >>> round(result.statistic, 3), result.df, round(result.p_value, 3)
    (3.855, 1, 0.05)
    """
    if method not in _METHODS:
        raise ValueError(f"method must be one of {_METHODS}, not {method!r}.")
    if null.has_priors or alternative.has_priors or null.batch_shape != alternative.batch_shape:
        raise ValueError("The test compares models that have no priors, and the same batch_shape.")
    if (df := (alternative.n_parameters - null.n_parameters) // null.batch_shape.numel()) < 1:
        raise ValueError(
            f"The null has {null.n_parameters} free parameters and the alternative "
            f"{alternative.n_parameters}. Pass the smaller model first."
        )
    aligned, options = split_keywords(keywords)
    given = aligned.get("given") if null_given is None else null_given
    of_null, options = (
        {**aligned, "given": given if null.conditional else None},
        {"seed": seed, **options},
    )
    ours, others = comparable(
        {"the null": null, "the alternative": alternative}, x, [of_null, aligned]
    )
    (small, worse), (large, better) = (
        _fitted(null, *ours, options),
        _fitted(alternative, *others, options),
    )
    regular = null.n_latent == alternative.n_latent
    if regular and (better < worse - 1e-3 - 1e-9 * worse.abs()).any():
        raise ValueError(
            "The alternative fits worse than the null, so is not nested, or needs restarts=."
        )
    result = _chi_squared(2 * (better - worse), df)
    if method == "chi2" or (method == "auto" and regular):
        return result
    if null.sequential != alternative.sequential:
        raise ValueError(
            "To simulate sequences, give the null as an HMM too, such as one of a single state."
        )
    rows, theirs = unit_weights(all_rows(small, *ours)), unit_weights(all_rows(large, *others))
    count, settings = resolve_size("n_bootstrap", n_bootstrap), _REPLICATE_OPTIONS | options
    return Significance(
        result.statistic,
        df,
        _like_for_like(small, large, rows, theirs, count, settings, seed),
        "bootstrap",
    )


def wald_test(
    model: Model, x: Any, restriction: Function, kind: str = "observed", **aligned: Any
) -> Significance:
    """Whether every entry of a function of the fitted model is 0. `kind` is as in `infer`."""
    value, factor = infer(model, x, kind, **aligned).factor(restriction)
    # The covariance itself would lose a slope and an intercept that are almost collinear.
    padded = torch.constant_pad_nd(factor, (0, value.shape[-1]))
    lower = torch.linalg.qr(padded.mT, "r").R.mT
    if (lower.diagonal(dim1=-2, dim2=-1).abs() <= 1e-9 * factor.norm(dim=-1)).any():
        raise ValueError("Some restrictions are constant, or follow from the others. Drop those.")
    z = torch.linalg.solve_triangular(lower, value.double().unsqueeze(-1), upper=False)
    return _chi_squared(z.square().sum((-2, -1)), value.shape[-1])


@torch.inference_mode(False)
def score_test(
    null: Model, x: Any, *paths: str, kind: str = "expected", **aligned: Any
) -> Significance:
    """Whether frozen parameters, those at `paths` or else all, could take better values.

    Only the null is fitted, as a copy. `kind` is as in `fisher_information`.
    """
    if null.batch_shape:
        raise ValueError("score_test takes one model, not a batch.")
    work = working_copy(_fitted(null, x, aligned, {})[0])
    if (df := work.unfreeze(*paths).n_parameters - null.n_parameters) < 1:
        raise ValueError(
            "Nothing is frozen there. Freeze the parameters to test, at their null values."
        )
    likelihood = Likelihood(work, x, aligned, priors=False)
    found = likelihood.derivatives(kind == "observed", kind == "outer_product")
    matrix = likelihood.information(kind, found)[0]
    if torch.linalg.cholesky_ex(matrix).info:
        raise ValueError(
            f"The {kind} information is not positive definite here. Use the likelihood-ratio test."
        )
    return _chi_squared(found.score[0] @ inverse(matrix) @ found.score[0], df)
