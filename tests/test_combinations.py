"""Features at once: each pair of them must fit, and reach one optimum by every trainer."""

import copy

import numpy as np
import pytest
import torch
from torch import distributions as d
from torch import nn
from zoo import gem, has_m_step

import torchem as te

GENERATOR = torch.Generator().manual_seed(0)
Y = torch.arange(400) % 2
GIVEN = torch.randn(400, 2, generator=GENERATOR).double()
NOISE = torch.randn(400, 3, generator=GENERATOR).double()
REAL = NOISE * (1 + NOISE.roll(1, 0) ** 2).sqrt() / 3 + 4 * Y[:, None] + GIVEN[:, :1] / 2
GAPS = torch.rand(400, 3, generator=GENERATOR) < 0.15
TIMES = (REAL[:, :1] / 2).exp()
CENSORED = torch.cat([TIMES.clamp_max(9), TIMES < 9], 1)


def line(n=1):
    return nn.Linear(2, n)


def holes(x):
    return x.masked_fill(GAPS[:, : x.shape[1]], torch.nan)


MODELS = {
    "regression with gaps": (lambda: te.Normal(mean=line(3), missing=True), holes(REAL)),
    "robust regression": (lambda: te.StudentT(loc=line(3), covariance_type="diag"), REAL),
    "tied students": (lambda: te.StudentT(n_features=3, covariance_type="tied"), REAL),
    "low-rank students with gaps": (
        lambda: te.StudentT(n_features=3, covariance_type="low_rank", rank=1, missing=True),
        holes(REAL),
    ),
    "survival": (lambda: te.Censored(te.LogNormal(loc=line())), CENSORED),
    "log-normals with gaps": (lambda: te.LogNormal(n_features=3, missing=True), holes(REAL.exp())),
    "table with everything": (
        lambda: te.Product(
            [
                te.Censored(te.Weibull()),
                te.Poisson(log_rate=line(), missing=True),
                te.Mixture([te.PointMass(), te.Gamma()]),
            ]
        ),
        torch.cat([CENSORED, holes(REAL[:, 1:2].abs().round()), REAL[:, 2:].relu()], 1),
    ),
    "wrapped regression": (lambda: te.from_torch(d.Gumbel, loc=line()), REAL[:, :1]),
    "wrapped vector": (lambda: te.from_torch(d.MultivariateNormal, n_features=3), REAL),
    "frozen wrapped part": (
        lambda: te.Product([te.from_torch(d.Cauchy, loc=0.0, scale=3.0).freeze(), te.Normal()]),
        REAL[:, :2],
    ),
    "multinomial regression": (
        lambda: te.Multinomial(logits=line(3)),
        (REAL + GIVEN[:, 1:] * NOISE).abs().round(),
    ),
}


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_in_a_mixture_with_a_prior_weights_and_labels(name, labelled):
    build, x = MODELS[name]
    start = te.Mixture(build(), 2).double().set_prior("weights", d.Dirichlet(torch.full((2,), 9.0)))
    aligned = {
        "sample_weight": 1 + torch.arange(400) % 3,
        "given": GIVEN if start.conditional else None,
    }
    aligned["labels"] = Y.where(torch.arange(400) < 100, -1) if labelled else None
    optima = [gem(start, x, **aligned).history[-1].item()]
    for train in [te.mle, *([te.em] if has_m_step(start) else [])]:
        model = copy.deepcopy(start)
        with torch.no_grad():
            model.mixing.slots["probs"].raw[0, 0] += 1
        optima.append(train(model, x, **aligned).history[-1].item())
        total = model(x, **aligned).sum() + model.log_prior()
        assert total.item() == pytest.approx(optima[-1])
    assert np.ptp(optima) < 0.02
    agreement = (start.predict(x, **aligned) == Y).double().mean()
    assert (
        "multinomial" in name or (agreement if labelled else (agreement - 0.5).abs() + 0.5) > 0.93
    )
    assert te.GEMTrainer(start, n_rows=800).step(x, **aligned).isfinite()
