"""Variances that are tiny but real: precise regressions, and a real encoder's dead columns."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close
from zoo import gem

import torchem as te
from torchem.kernels import plain

approx = pytest.approx
TRAINERS = pytest.mark.parametrize("train", [te.em, te.mle, gem])
RANDOM = np.random.default_rng(0)
T, NOISE = np.linspace(0, 1e4, 1000), RANDOM.normal(size=(2, 1000))


@TRAINERS
@pytest.mark.parametrize("deviation", [0.05, 1e-5])
def test_a_precise_regression_equals_least_squares(deviation, train):
    y = 3 * T + 7 + deviation * NOISE[0]
    best = sm.OLS(deviation * NOISE[0], sm.add_constant(T)).fit().llf
    fit = train(te.Normal(mean=nn.Linear(1, 1)), y, given=T)
    assert fit.converged and fit.log_likelihood.item() == approx(best, abs=0.01)


def test_each_of_two_precise_lines_keeps_its_own_deviation():
    second = np.arange(1000) % 2 == 1
    y = np.where(second, 1e5 - 2 * T + 1e-3 * NOISE[0], 3 * T + 0.05 * NOISE[0])
    te.em(model := te.Mixture(te.Normal(mean=nn.Linear(1, 1)), 2), y, given=T)
    deviations = model.components.covariance.flatten().sqrt().sort().values
    assert deviations.tolist() == approx([1e-3, 0.05], rel=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("intercept", [0.0, 1e4])
def test_an_exact_line_is_at_the_floor(intercept, dtype):
    model = te.Normal(mean=nn.Linear(1, 1))
    with pytest.warns(te.FitWarning, match="floor"):
        fit = te.em(model, (0.3 * T + intercept).astype(dtype), given=T.astype(dtype))
    assert fit.converged


@TRAINERS
def test_a_column_that_another_nearly_determines(train):
    x = np.c_[T, 3 * T + 0.05 * NOISE[0], NOISE[1]]
    apart = np.c_[T, 0.05 * NOISE[0], NOISE[1]]  # a shear, which keeps volumes
    peer = stats.multivariate_normal([0] * 3, np.corrcoef(apart.T))
    best = peer.logpdf(stats.zscore(apart)).sum() - 1000 * np.log(apart.std(0)).sum()
    fit = train(model := te.Normal(n_features=3), x)
    assert fit.converged and fit.log_likelihood.item() == approx(best, abs=0.01)
    assert te.infer(model, x).status == "maximum"


def test_two_precise_responses_with_a_full_covariance():
    y = np.c_[3 * T, -T] + 0.05 * NOISE.T
    te.em(model := te.Normal(mean=nn.Linear(1, 2)), y, given=T)
    residuals = sm.OLS(0.05 * NOISE.T, sm.add_constant(T)).fit().resid
    assert model.covariance.detach().numpy() == approx(residuals.T @ residuals / 1000, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1e25])
@pytest.mark.parametrize("kind", ["full", "tied", "diag"])
def test_variances_beyond_float32_read_back_finite_and_positive(kind, scale):
    x = torch.randn(20_000, 4) + 8 * (torch.arange(20_000) % 2)[:, None]
    plain_fit = te.em(te.GaussianMixture(2, 4, kind), x)
    fit = te.em(model := te.GaussianMixture(2, 4, kind), x * torch.tensor([1, scale, 1, 1]))
    assert fit.log_likelihood.item() + 20_000 * np.log(scale) == approx(
        plain_fit.log_likelihood, abs=1
    )
    matrices = model.covariances.diag_embed() if kind == "diag" else model.covariances
    assert matrices.isfinite().all() and not torch.linalg.cholesky_ex(matrices.double()).info.any()
    rows = model.sample(5)
    assert_close(model.to_torch().log_prob(rows).float(), model(rows), rtol=1e-4, atol=1e-3)
    estimator = te.sklearn.to_sklearn(model)
    assert np.isfinite([estimator.covariances_, estimator.precisions_]).all()


@pytest.fixture(scope="module")
def sentences():
    """all-MiniLM-L6-v2 on lines of Python's help. Two of its columns are near 1e-32."""
    from pydoc_data.topics import topics

    transformers, name = (
        pytest.importorskip("transformers"),
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    lines = sorted(
        {line for text in topics.values() for line in text.splitlines() if len(line) > 60}
    )
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        lines[::2][:1500], truncation=True, max_length=12, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    return nn.functional.normalize((hidden * batch.attention_mask[..., None]).sum(1))


def test_sentence_embeddings_fit_on_the_kernels(sentences, monkeypatch):
    assert sentences.abs().amax(0).min() < 1e-30
    scales = sentences.double().std(0)
    for kind in ("full", "tied", "diag", "tied_diag", "spherical", "tied_spherical"):
        for train in (te.em, te.mle, gem):
            with monkeypatch.context() as patch:
                for name in ("scores", "moments", "pooled_moments"):
                    patch.setattr(plain, name, None)
                model = te.GaussianMixture(2, 384, kind)
                fit = train(model, sentences, labels=torch.arange(len(sentences)) % 2)
            assert fit.converged and model.covariances.isfinite().all()
            if "spherical" in kind:
                continue
            oracle = te.GaussianMixture(2, 384, kind)
            labels = torch.arange(len(sentences)) % 2
            best = te.em(oracle, sentences / scales, labels=labels, backend="torch").log_likelihood
            assert fit.log_likelihood.item() == approx(
                best - len(labels) * scales.log().sum(), abs=5
            )


@pytest.mark.parametrize("n", [30, 1500])
def test_shrinkage_does_not_depend_on_the_batches(n):
    x = torch.randn(n, 40).double() * torch.logspace(-3, 3, 40)

    def fresh():
        return te.Normal(n_features=40).double().set_prior("covariance", te.Shrinkage())

    (whole := fresh()).m_step(whole.e_step(x))
    for size in (n // 30, 7):
        (model := fresh()).m_step(
            sum(model.e_step(rows) for rows in x[torch.randperm(n)].split(size))
        )
        assert_close(model.scatter.raw, whole.scatter.raw, rtol=1e-6, atol=1e-8)
    te.em(fitted := fresh(), x)
    assert_close(fitted.covariance.diagonal(), whole.covariance.diagonal(), rtol=0.02, atol=0)


def test_online_shrinkage_finds_the_units_from_single_rows_and_keeps_them():
    x = 1e-3 * torch.randn(150, 20).double()

    def fresh():
        model = te.Normal(mean=torch.zeros(20).double(), covariance=1e-6)
        return te.OnlineEM(model.set_prior("covariance", te.Shrinkage(500)), n_rows=150)

    online, resumed = fresh(), fresh()
    for row in x[:-1].split(1):
        online.step(row)
    resumed.load_state_dict(online.state_dict())
    online.step(x[-1:]), resumed.step(x[-1:])
    assert_close(resumed.model.scatter.raw, online.model.scatter.raw)
    assert online.model.covariance.diagonal().mean().item() == approx(1e-6, rel=0.3)
