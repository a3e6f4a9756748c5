"""Baum-Welch, Viterbi and scoring beside hmmlearn and dynamax."""

import copy
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import torchem as te

from .families import compare
from .timing import fastest, per_iteration


class Case(NamedTuple):
    call: str
    b: int
    t: int
    d: int
    k: int
    kind: str = "Gaussian"

    def __str__(self) -> str:
        return f"{self.call}, {self.b:,} x {self.t:,} x {self.d}, K={self.k} {self.kind}"


_SYMBOLS = 32
_SIZES = [(1, 500_000, 2, 4), (1000, 200, 8, 16), (100, 500, 16, 64)]
_ALONE = ("hmmlearn",)
CASES = [
    *((Case("EM", *size), ("hmmlearn", "dynamax"), goal) for size, goal in zip(_SIZES, (4, 8, 8))),
    (Case("EM", 1000, 200, 1, 16, "categorical"), _ALONE, 5),
    (Case("EM", 2000, 200, 8, 16, "ragged"), _ALONE, 5),
    (Case("EM", 1000, 200, 8, 16, "left to right"), _ALONE, 1),
    *((Case(call, *size), _ALONE, 3) for call in ("Viterbi", "score") for size in _SIZES),
]


def problem(case: Case) -> tuple[Any, te.HMM]:
    """Sequences from a sticky chain, and a start near it."""
    torch.manual_seed(0)
    eye, initial = torch.eye(case.k), torch.ones(case.k) / case.k
    transition = 0.8 * eye + 0.2 * torch.randn(case.k, case.k).softmax(1)
    if case.kind == "left to right":
        transition, initial = 0.92 * eye + 0.08 * eye[[*range(1, case.k), -1]], eye[0]
    emissions = te.Normal(
        mean=2 * torch.randn(case.k, case.d), covariance=1.0, covariance_type="diag"
    )
    if case.kind == "categorical":
        emissions = te.Categorical(logits=2 * torch.randn(case.k, 1, _SYMBOLS))
    model = te.HMM(emissions, initial=initial, transition=transition)
    x = model.sample((case.b, case.t))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    if case.kind == "ragged":
        x = [one[:n] for one, n in zip(x, torch.randint(1, case.t, (case.b,)))]
    return x, model


def _torchem(x: Any, start: te.HMM) -> dict[str, Callable[..., Any]]:
    def em(count: int) -> Any:
        model = copy.deepcopy(start)
        return te.em(model, x, accelerate=False, max_iter=count, tol=0, progress=False).history[-2]

    return {
        "EM": em,
        "Viterbi": lambda: start.viterbi(x),
        "score": torch.no_grad()(lambda: start(x).sum()),
    }


def _hmmlearn(x: Any, start: te.HMM) -> dict[str, Callable[..., Any]]:
    from hmmlearn import hmm

    logging.disable()
    rows, lengths = torch.cat(list(x)).numpy(), [len(one) for one in x]
    initial, transition, *own = (slot().detach().numpy() for slot in start.find())
    options = {"init_params": "", "implementation": "scaling", "tol": -np.inf}
    if isinstance(start.emissions, te.Categorical):
        peer, rows = hmm.CategoricalHMM(start.n_states, **options), rows.astype(int)
        peer.emissionprob_ = own[0][:, 0]
    else:
        peer = hmm.GaussianHMM(start.n_states, "diag", **options)
        peer.means_, peer.covars_ = own
    peer.startprob_, peer.transmat_ = initial[0], transition

    def em(count: int) -> Any:
        peer.n_iter = peer.monitor_.n_iter = count
        return copy.deepcopy(peer).fit(rows, lengths).monitor_.history[-1]

    return {
        "EM": em,
        "Viterbi": lambda: peer.predict(rows, lengths),
        "score": lambda: peer.score(rows, lengths),
    }


def _dynamax(x: Any, start: te.HMM) -> dict[str, Callable[..., Any]]:
    """`fit_em` compiles on every call, so this compiles its step once."""
    import jax
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    initial, transition, means, variances = (
        jax.numpy.array(s.value().detach().numpy()) for s in start.find()
    )
    peer, rows = DiagonalGaussianHMM(*means.shape), jax.numpy.array(x.numpy())
    first, properties = peer.initialize(
        jax.random.PRNGKey(0),
        initial_probs=initial[0],
        transition_matrix=transition,
        emission_means=means,
        emission_scale_diags=variances**0.5,
    )
    state = peer.initialize_m_step_state(first, properties)

    @jax.jit
    def step(values: Any) -> Any:
        statistics, scores = jax.vmap(lambda one: peer.e_step(values, one))(rows)
        return peer.m_step(values, properties, statistics, state)[0], scores.sum()

    def em(count: int) -> Any:
        values = first
        for _ in range(count):
            values, score = jax.block_until_ready(step(values))
        return score

    return {"EM": em}


def measure(library: str, case: Case) -> tuple[float, float]:
    """For Viterbi, the score is the mean state."""
    warnings.simplefilter("ignore")
    x, start = problem(case)
    run = {"torchem": _torchem, "hmmlearn": _hmmlearn, "dynamax": _dynamax}[library](x, start)[
        case.call
    ]
    if case.call == "EM":
        score = run(2)
        seconds = per_iteration(run, 9 if library == "torchem" else 3)
    else:
        score, seconds = np.asarray(run()).sum(), fastest(run, 0.5)
    return seconds, float(score) / sum(map(len, x))


def report() -> None:
    compare(measure, CASES)
