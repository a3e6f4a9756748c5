"""Mixtures inside training loops, each beside what it replaces."""

import copy
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import distributions, nn

import torchem as te

from . import datasets
from .timing import fastest, isolated

_RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_BATCH, _CHECK_EVERY, _LONGEST = 1024, 5, 12.0


class Coupling(nn.Module):
    """One affine coupling layer, which starts as the identity."""

    def __init__(self, d: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(d // 2, 32), nn.Tanh(), nn.Linear(32, d))
        nn.init.zeros_(self.net[2].weight), nn.init.zeros_(self.net[2].bias)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        kept, moved = x.chunk(2, 1)
        shift, log_gain = self.net(kept).chunk(2, 1)
        return torch.cat([kept, moved * log_gain.exp() + shift], 1), log_gain.sum(1)


def _time_to(goal: float, use_gem: bool, rate: float, limit: float) -> tuple[float, float]:
    """Seconds of training from a shared start until a held-out goal, and the best score by then."""
    torch.manual_seed(0)
    x, held_out = torch.from_numpy(datasets.patches(105_000, 16)).split(100_000)
    x, held_out = ((rows - x.mean(0)) / x.std(0) for rows in (x, held_out))
    model, flow = te.GaussianMixture(16, 16), Coupling(16)
    te.em(model, x[:_BATCH], accelerate=False, max_iter=0)
    optimizer = torch.optim.Adam([*model.parameters(), *flow.parameters()], rate)
    trainer, spent, best = te.GEMTrainer(model, optimizer, encoder=flow), 0.0, -np.inf

    def score(rows: torch.Tensor) -> torch.Tensor:
        codes, log_det = flow(rows)
        return (model(codes) + log_det).mean()

    while spent < limit and best < goal:
        begin = time.perf_counter()
        for _ in range(_CHECK_EVERY):
            batch = x[torch.randint(len(x), (_BATCH,))]
            if use_gem:
                trainer.step(batch)
            else:
                optimizer.zero_grad()
                (-score(batch)).backward()
                optimizer.step()
        spent += time.perf_counter() - begin
        with torch.no_grad():
            best = max(best, score(held_out).item())
    return spent, best


def gem_against_adam() -> tuple[float, float]:
    """The goal is the best that Adam reaches in its time, at its best learning rate."""
    _time_to(np.inf, True, 1e-3, 0.1)
    goal, rate = max((_time_to(np.inf, False, rate, _LONGEST / 2)[1], rate) for rate in _RATES)
    theirs = _time_to(goal, False, rate, _LONGEST)[0]
    return _time_to(goal, True, 1e-3, _LONGEST)[0], theirs


def online_step(kind: str) -> tuple[float, float]:
    x, model = (
        torch.from_numpy(datasets.planted(4096, 64, 64, 20)[0]),
        te.GaussianMixture(64, 64, kind),
    )
    te.em(model, datasets.planted(40_960, 64, 64, 20)[0], max_iter=2, restarts=1, progress=False)
    online = te.OnlineEM(copy.deepcopy(model))
    return fastest(lambda: [online.step(x) for _ in range(10)]) / 10, fastest(lambda: model(x))


def losses_fit() -> tuple[float, float]:
    from sklearn.mixture import GaussianMixture

    random = np.random.default_rng(0)
    losses = np.r_[random.gamma(2, 0.1, 30_000), random.normal(3, 0.8, 20_000)].astype("f")[:, None]
    return (
        fastest(
            lambda: te.em(te.GaussianMixture(2, 1), losses, accelerate=False, max_iter=10, tol=0)
        ),
        fastest(lambda: GaussianMixture(2, max_iter=10, tol=0).fit(losses)),
    )


def head(n: int, width: int, k: int, d: int) -> tuple[float, float]:
    features, y = torch.randn(n, width, requires_grad=True), torch.randn(n, d)
    ours = te.MixtureHead(width, te.Normal(n_features=d, covariance_type="diag"), k)
    layer = nn.Linear(width, k * (2 * d + 1))

    def theirs() -> None:
        logits, means, log_scales = layer(features).split([k, k * d, k * d], 1)
        normal = distributions.Normal(means.view(n, k, d), log_scales.view(n, k, d).exp(), False)
        choice, parts = (
            distributions.Categorical(logits=logits, validate_args=False),
            distributions.Independent(normal, 1, False),
        )
        distributions.MixtureSameFamily(choice, parts, False).log_prob(y).mean().backward()

    return fastest(lambda: ours(y, given=features).mean().backward()), fastest(theirs)


ROWS: list[tuple[str, Callable[..., Any], tuple[Any, ...], str, float]] = [
    ("GEM to a held-out goal, flow and K=16 full", gem_against_adam, (), "tuned Adam", 3),
    ("OnlineEM step, 4,096 x 64, K=64 diag", online_step, ("diag",), "a forward pass", 0.5),
    ("OnlineEM step, 4,096 x 64, K=64 full", online_step, ("full",), "a forward pass", 0.5),
    ("50,000 losses, K=2, 10 iterations", losses_fit, (), "scikit-learn", 3),
    ("Head, 4,096 x 32 features, K=16, D=8", head, (4096, 32, 16, 8), "MixtureSameFamily", 2),
    ("Head, 4,096 x 256 features, K=16, D=8", head, (4096, 256, 16, 8), "MixtureSameFamily", 2),
    ("Head, 256 x 64 features, K=5, D=2", head, (256, 64, 5, 2), "MixtureSameFamily", 2),
]


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    warnings.simplefilter("ignore")
    return function(*arguments)


def table(rows: list[tuple[str, Callable[..., Any], tuple[Any, ...], str, float]]) -> None:
    """Each function gives torchem's seconds and its rival's, from one process."""
    print("| Case | torchem | Beside | Ratio | Target |\n" + "| --- " * 5 + "|")
    results = isolated(
        _quietly, [(function, *arguments) for _, function, arguments, _, _ in rows], True
    )
    for (name, _, _, rival, target), (ours, theirs) in zip(rows, results):
        print(
            f"| {name} | {ours * 1e3:.1f} ms | {theirs * 1e3:.1f} ms, {rival} "
            f"| {theirs / ours:.2f}x | {target}x |",
            flush=True,
        )


def report() -> None:
    table(ROWS)
