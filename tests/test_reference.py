"""Published maximum-likelihood results on classic data, from default settings."""

import numpy as np
import pytest
import torch
from torch import nn
from zoo import TRAINERS, gem

import torchem as te

approx = pytest.approx
any_trainer = pytest.mark.parametrize("train", TRAINERS.values(), ids=TRAINERS)
with_search = pytest.mark.parametrize("train", [te.em, te.mle])
by_gradient = pytest.mark.parametrize("train", [te.mle, gem])


def linear(n_in, n_out=1):
    return nn.Linear(n_in, n_out, dtype=torch.float64)


def reached(fit):
    assert fit.converged
    return fit.log_likelihood.item()


def test_three_coins(reference):
    coins = te.Mixture(te.Bernoulli(probs=[[0.55], [0.67]]), weights=[0.46, 0.54])
    te.em(coins, reference("three_coins"), accelerate=False)
    found = coins.weights[0].item(), *coins.components.probs.flatten().tolist()
    assert found == approx((0.461863, 0.534595, 0.656135), abs=1e-6)


class Linkage(nn.Module):
    def __init__(self):
        super().__init__()
        self.logit = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self):
        t = self.logit.sigmoid()
        return torch.stack([2 + t, 1 - t, 1 - t, t]) / 4


@by_gradient
def test_linkage(reference, train):
    cells = Linkage()
    reached(train(te.Multinomial(probs=cells), [reference("linkage")["count"].tolist()]))
    assert cells.logit.sigmoid().item() == approx(0.6268214979, abs=1e-6)


@with_search
def test_earthquakes(reference, train):
    fit = train(te.Mixture(te.Poisson(), 2), reference("earthquakes")["count"])
    assert reached(fit) == approx(-360.369044, abs=1e-4)


@with_search
def test_carcinoma(reference, train):
    ratings = reference("carcinoma")
    fit = train(te.Mixture(te.Bernoulli(n_features=7), 3), ratings - ratings.min())
    assert reached(fit) == approx(-293.704979, abs=1e-3)


@any_trainer
def test_cholesterol(reference, train):
    model = te.Normal(n_features=3, missing=True)
    assert reached(train(model, reference("cholesterol"))) == approx(-376.915465, abs=1e-5)
    assert model.mean[2].item() == approx(222.23717, abs=1e-3)


@by_gradient
def test_dobson(reference, train):
    table, model = reference("dobson"), te.Poisson(log_rate=linear(4))
    levels = [table[name] == level for name in ("outcome", "treatment") for level in (2, 3)]
    assert reached(train(model, table.counts, given=np.stack(levels, 1))) == approx(-23.380659)
    assert model.log_rate.bias.item() == approx(3.044522, abs=1e-5)


@with_search
def test_co2_gnp(reference, train):
    table = reference("co2_gnp")
    fit = train(te.Mixture(te.Normal(mean=linear(1)), 2), table.co2, given=table.gnp)
    assert reached(fit) == approx(-66.939768, abs=1e-4)


@by_gradient
def test_groundbeef(reference, train):
    model = te.Weibull()
    assert reached(train(model, reference("groundbeef"))) == approx(-1255.224720, abs=1e-4)
    assert model.concentration.item() == approx(2.185612, abs=1e-4)


@any_trainer
def test_chem(reference, train):
    model = te.StudentT(df=5.0).freeze("df")
    assert reached(train(model, reference("chem"))) == approx(-41.140917, abs=1e-5)
    assert (model.loc.item(), model.scale.item()) == approx((3.18541, 0.642174), abs=1e-4)


@by_gradient
def test_motors(reference, train):
    table, model = reference("motors"), te.Censored(te.Weibull(log_scale=linear(1)))
    fit = train(model, table[["time", "cens"]], given=table.temp)
    assert reached(fit) == approx(-147.365061, abs=1e-5)


@with_search
def test_household(reference, train):
    x = torch.tensor(reference("household")[["housing", "food", "service"]].to_numpy(float))
    model = te.Mixture(te.VonMisesFisher(n_features=3), 2)
    assert reached(train(model, nn.functional.normalize(x))) == approx(11.838298, abs=1e-4)
    assert sorted(model.components.concentration.tolist()) == approx([17.9587, 114.7196], 1e-3)


@by_gradient
def test_spector(train):
    data = pytest.importorskip("statsmodels.datasets.spector").load()
    fit = train(te.Bernoulli(logits=linear(3)), data.endog, given=data.exog)
    assert reached(fit) == approx(-12.889634, abs=1e-5)
