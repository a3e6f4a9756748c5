"""Pictures of fits, with matplotlib. Each draws on `ax`, or the current axes, and returns it."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from .composites import HMM, Mixture
from .composites.switch import Switch
from .data import as_tensor
from .families.elliptical import Elliptical
from .model import Model

__all__ = ["curves", "density", "ellipses", "selection", "states"]

_GRID = 120


def _host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().double().cpu().numpy()


def _axis(values: np.ndarray, discrete: bool, count: int) -> np.ndarray:
    low, high = np.nanquantile(values[np.isfinite(values)], [0.002, 0.998])
    if discrete:
        return np.unique(np.linspace(low, high + 1, count).round())
    margin = 0.1 * (high - low) or 1.0
    return np.linspace(low - margin, high + margin, count)


@torch.no_grad()
def density(model: Model, x: Any = None, ax: Any = None) -> Any:
    """A model of one or two columns over its rows, or over its own draws.

    An HMM is drawn as the mixture of its emissions, weighted by their use in `x`.
    """
    if model.n_features > 2 or model.batch_shape or model.conditional:
        raise ValueError(
            "density() draws one model of 1 or 2 features; take model.marginal(columns)."
        )
    ax, x = ax or plt.gca(), model.sample(2000, seed=0) if x is None else as_tensor(x)
    x = x.reshape(-1, model.n_features)
    if isinstance(model, HMM):
        shares = model.emissions(x).softmax(-1).nanmean(0)
        model = Mixture(model.emissions, weights=shares / shares.sum())
    rows = _host(x)
    if model.n_features == 1:
        grid = _axis(rows[:, 0], model.discrete, 4 * _GRID)
        bins = grid - 0.5 if model.discrete else grid[::12]
        ax.hist(rows[np.isfinite(rows)], bins, density=True, color="0.85")
        total = model(grid).exp()
        if isinstance(model, Mixture):
            ax.plot(grid, _host(model.posterior(grid) * total[:, None]), linewidth=1)
        ax.plot(grid, _host(total), "k.-" if model.discrete else "k-")
        ax.set(xlabel="x", ylabel="probability" if model.discrete else "density")
        return ax
    grid = np.stack(np.meshgrid(*(_axis(column, model.discrete, _GRID) for column in rows.T)), -1)
    colours = (
        _host(model.posterior(x).nan_to_num().argmax(-1)) % 10
        if isinstance(model, Mixture)
        else 0 * rows[:, 0]
    )
    ax.scatter(
        *rows.T,
        c=colours,
        s=np.clip(6000 / len(rows), 4, 24),
        cmap="tab10",
        vmin=0,
        vmax=10,
        linewidths=0,
    )
    scores = _host(model(x))
    levels = np.unique(np.quantile(scores[np.isfinite(scores)], [0.02, 0.1, 0.3, 0.6]))
    ax.contour(
        *grid.transpose(2, 0, 1),
        _host(model(grid)),
        levels,
        colors="k",
        linewidths=0.6,
        linestyles="solid",
    )
    ax.set(xlabel="column 0", ylabel="column 1")
    return ax


@torch.no_grad()
def ellipses(
    model: Model, ax: Any = None, columns: tuple[int, int] = (0, 1), mass: float = 0.95
) -> Any:
    """For each normal component, the ellipse that holds `mass` of it in two columns."""
    family = model.components if isinstance(model, Switch) else model
    if not isinstance(family, Elliptical) or family.conditional:
        raise ValueError("ellipses() draws a Normal or a StudentT, or a mixture or HMM of them.")
    ax, family = ax or plt.gca(), family.marginal(list(columns))
    angles = torch.linspace(0, 2 * math.pi, 100, device=family.device)
    circle = torch.stack([angles.cos(), angles.sin()], -1)
    for k, centre in enumerate(family.location.read().view(-1, 2)):
        distance = family.mahalanobis(centre + circle).view(len(circle), -1)[:, k, None]
        ax.plot(
            *_host(centre + circle * (-2 * math.log1p(-mass) / distance).sqrt()).T, color=f"C{k}"
        )
    return ax


def curves(*fits: Any, ax: Any = None) -> Any:
    """Each fit's objective by iteration."""
    ax = ax or plt.gca()
    for fit in fits:
        ax.plot(_host(fit.history).reshape(len(fit.history), -1), marker=".")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="iteration", ylabel="objective")
    return ax


def selection(result: Any, ax: Any = None) -> Any:
    """The criterion by the number of components, with a line for each kind of candidate."""
    ax = ax or plt.gca()
    kinds: dict[str, list[tuple[int, float]]] = {}
    for row in result.table:
        if row["status"] != "collapsed":
            kinds.setdefault(row["model"].partition(", K=")[0], []).append(
                (row["components"], row[result.criterion])
            )
    lines = [ax.plot(*zip(*sorted(points)), marker="o")[0] for points in kinds.values()]
    for text in ax.legend(lines, list(kinds)).get_texts():
        text.set_parse_math(False)  # users name the candidates
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="components", ylabel=result.criterion)
    return ax


def states(hmm: HMM, x: Any, ax: Any = None, **aligned: Any) -> Any:
    """One sequence, shaded by its most probable path."""
    ax, path = ax or plt.gca(), hmm.viterbi(x, **aligned)
    if not isinstance(path, Tensor) or path.ndim != 1:
        raise ValueError("states() draws one sequence under one model.")
    found, counts = path.unique_consecutive(return_counts=True)
    for state, end, count in zip(found.tolist(), counts.cumsum(0).tolist(), counts.tolist()):
        if state >= 0:
            ax.axvspan(end - count - 0.5, end - 0.5, color=f"C{state}", alpha=0.25, linewidth=0)
    ax.plot(_host(as_tensor(x)), "k", linewidth=0.8)
    ax.set(xlabel="step", xlim=(-0.5, len(path) - 0.5))
    return ax
