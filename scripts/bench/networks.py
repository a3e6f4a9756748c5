"""Networks in place of values: the default `mle` beside torch's L-BFGS, for as many passes."""

import copy
import time
import warnings
from itertools import pairwise

import numpy as np
import torch
from sklearn.datasets import load_diabetes
from torch import Tensor, nn

import torchem as te

_PASSES, _SEEDS = 150, range(1000, 1020)
Case = tuple[te.Model, Tensor, Tensor]


def _mlp(*sizes: int, activation: type = nn.Tanh) -> nn.Module:
    layers = [one for a, b in pairwise(sizes) for one in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def _sine(*hidden: int, activation: type) -> Case:
    given = 6 * torch.rand(500, 1)
    model = te.Normal(mean=_mlp(1, *hidden, 1, activation=activation))
    return model, given.sin() + 0.1 * torch.randn(500, 1), given


def _diabetes() -> Case:
    given, y = (torch.tensor(a).float() for a in load_diabetes(return_X_y=True, scaled=False))
    return te.Normal(mean=_mlp(10, 4, 1)), y, given


def _experts() -> Case:
    given = 6 * torch.rand(1000, 1)
    means = given.sin().where(torch.rand(1000, 1) < (given - 3).sigmoid(), 2 + given / 9)
    model = te.Mixture(te.Normal(mean=_mlp(1, 8, 1)), 2, logits=_mlp(1, 4, 2))
    return model, means + 0.15 * torch.randn(1000, 1), given


def _counts() -> Case:
    given = torch.randn(1000, 3)
    rates = ((given[:, 0] * given[:, 1]).tanh() + given[:, 2].cos() + 1).exp()
    return te.Poisson(log_rate=_mlp(3, 8, 1)), torch.poisson(rates), given


def _classes() -> Case:
    given = torch.randn(3000, 4)
    y = torch.bernoulli((2 * given[:, 0] * given[:, 1] + given[:, 2]).sigmoid())
    return te.Bernoulli(logits=_mlp(4, 8, 1, activation=nn.ReLU)), y, given


_CASES = {
    "A sine, 16 tanh units": lambda: _sine(16, activation=nn.Tanh),
    "A sine, 16 ReLU units": lambda: _sine(16, activation=nn.ReLU),
    "A sine, 2 x 32 ReLU units": lambda: _sine(32, 32, activation=nn.ReLU),
    "Diabetes, unscaled, 4 tanh units": _diabetes,
    "Two experts and a gate": _experts,
    "Counts, 8 tanh units": _counts,
    "Two classes, 8 ReLU units": _classes,
}


def _by_torch(model: te.Model, y: Tensor, given: Tensor) -> float:
    optimizer = torch.optim.LBFGS(
        model.parameters(), 1, _PASSES, _PASSES, 0, 0, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        (loss := -model(y, given=given).mean()).backward()
        return loss

    optimizer.step(closure)
    return model(y, given=given).double().sum().nan_to_num(-torch.inf).item()


def _by_torchem(model: te.Model, y: Tensor, given: Tensor) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", te.FitWarning)
        fit = te.mle(model, y, given=given, max_iter=_PASSES - 1, progress=False)
    return fit.log_likelihood.item()


def report() -> None:
    print("| Network | Seeds at least as high | Lead in nats: median | Worst | Time | torch's |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, build in _CASES.items():
        totals, seconds = np.zeros((2, 2, len(_SEEDS)))
        for index, seed in enumerate(_SEEDS):
            torch.manual_seed(seed)
            model, y, given = build()
            for side, fit in enumerate((_by_torchem, _by_torch)):
                begin = time.perf_counter()
                totals[side, index] = fit(copy.deepcopy(model), y, given)
                seconds[side, index] = time.perf_counter() - begin
        leads, (ours, theirs) = totals[0] - totals[1], 1e3 * np.median(seconds, 1)
        print(
            f"| {name} | {(leads >= 0).sum()} of {len(leads)} | {np.median(leads):.1f} "
            f"| {leads.min():.1f} | {ours:.0f} ms | {theirs:.0f} ms |"
        )
