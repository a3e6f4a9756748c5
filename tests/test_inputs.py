"""Data as users hold it, and errors that name their cause and change nothing."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from zoo import TRAINERS, textbook, values

import torchem as te
from torchem.data import dataset, source

X = np.random.default_rng(0).integers(20, size=(90, 2)) + 40 * (np.arange(90) // 45)[:, None]
CLEAN = torch.tensor(X, dtype=torch.float64)


def started():
    return te.GaussianMixture(means=[[5, 5], [50, 50]], covariances=30.0, dtype=torch.float64)


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "int64": X,
    "uint8": X.astype("u1"),
    "uint32": X.astype("u4"),
    "float16": X.astype("f2"),
    "big-endian": X.astype(">f4"),
    "object": X.astype(object),
    "bfloat16": CLEAN.bfloat16(),
    "reversed": X[::-1].astype(float)[::-1],
    "fortran": np.asfortranarray(X, float),
    "strided": CLEAN.repeat_interleave(2, 1)[:, ::2],
    "read-only": read_only(X.astype(float)),
    "masked": np.ma.array(X),
    "list": X.tolist(),
    "tuples": tuple(map(tuple, X.tolist())),
    "list of arrays": list(X),
    "frame": pd.DataFrame({"a": X[:, 0], "b": X[:, 1] * 1.0}),
    "nullable": pd.DataFrame(X).astype("Int64"),
    "requires grad": CLEAN.clone().requires_grad_(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_fit_and_scores(form):
    assert_close(textbook(started(), FORMS[form]), textbook(started(), CLEAN))
    assert_close(started()(FORMS[form]), started()(CLEAN))
    assert_close(started().e_step(FORMS[form]).log_likelihood, started()(CLEAN).sum())
    assert te.em(te.GaussianMixture(2, 2), FORMS[form]).converged


WEIGHT = torch.arange(90.0) % 4


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    ("data", "fields"),
    [
        (DataLoader(TensorDataset(CLEAN, WEIGHT), 7, shuffle=True), ("x", "sample_weight")),
        (DataLoader(TensorDataset(WEIGHT, CLEAN, -WEIGHT), 89), ("sample_weight", "x", None)),
        ([{"x": x, "sample_weight": w} for x, w in zip(CLEAN.split(40), WEIGHT.split(40))], None),
        ({"x": CLEAN.view(9, 10, 2), "sample_weight": WEIGHT.view(9, 10)}, None),
        ((CLEAN, WEIGHT), ("x", "sample_weight")),
    ],
)
def test_streams_equal_memory(data, fields, kept_bytes, monkeypatch):
    monkeypatch.setattr(dataset, "_KEPT_BYTES", kept_bytes)
    for module in (dataset, source):
        monkeypatch.setattr(module, "COPIED_NUMBERS", 64)
    expected = textbook(started(), CLEAN, sample_weight=WEIGHT)
    assert_close(textbook(started(), data, fields=fields), expected)
    fresh = te.em(te.GaussianMixture(2, 2), data, fields=fields).log_likelihood
    assert_close(fresh, te.em(started(), CLEAN, sample_weight=WEIGHT).log_likelihood)


def test_a_stream_that_reuses_its_buffer():
    class Reusing:
        def __iter__(self):
            buffer = torch.empty(10, 2, dtype=torch.float64)
            return (buffer.copy_(part) for part in CLEAN.split(10))

    assert_close(textbook(started(), Reusing()), textbook(started(), CLEAN))


def with_entry(value):
    x = CLEAN.clone()
    x[7, 1] = value
    return x


BAD = [
    (with_entry(torch.nan), {}, "nan at row 7, column 1. Drop"),
    (with_entry(torch.inf), {}, "inf at row 7, column 1"),
    (list(with_entry(torch.nan).split(5)), {}, "row 7, column 1"),
    (
        pd.DataFrame(with_entry(torch.nan).numpy(), columns=["a", "b"]).astype("Int64"),
        {},
        r"column 1 \('b'\)",
    ),
    (np.ma.masked_invalid(with_entry(torch.inf).numpy()), {}, "nan at row 7"),
    (CLEAN[:0], {}, "no rows"),
    ([], {}, "no rows"),
    (CLEAN[:1], {}, "2 components, but the data has only 1"),
    (CLEAN[:, :1], {}, r"shape \(90, 1\), but the model has 2"),
    (CLEAN.T, {}, "transpose x"),
    ([CLEAN, CLEAN[:, :1]], {}, "In batch 1"),
    ([[1, 2], [3]], {}, "rectangular"),
    (pd.DataFrame({"a": [1, 2, 3], "b": list("xyz")}), {}, "numbers"),
    (CLEAN.to(torch.complex64), {}, "complex"),
    (sparse.csr_matrix(X), {}, "toarray"),
    (iter([CLEAN]), {}, "one-shot"),
    (DataLoader(TensorDataset(CLEAN, WEIGHT), 7), {}, r"fields=\('x', None\)"),
    (TensorDataset(CLEAN), {}, "DataLoader"),
    (CLEAN, {"sample_weight": WEIGHT - 1}, "sample_weight is -1 at row 0"),
    (CLEAN, {"sample_weight": 0 * WEIGHT}, "Every sample_weight is zero"),
    (CLEAN, {"sample_weight": WEIGHT[1:]}, "one weight a row"),
    (CLEAN, {"max_iter": -1}, "max_iter"),
    (CLEAN, {"tol": torch.nan}, "tol"),
    (CLEAN, {"restarts": 0}, "restarts"),
    (CLEAN, {"backend": "fast"}, "backend"),
    (CLEAN, {"cuda_graph": True}, "CUDA device"),
    (CLEAN, {"max_iters": 3}, "max_iters"),
]


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(("data", "options", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input_is_named_and_changes_nothing(trainer, data, options, message):
    model = te.GaussianMixture(2, 2)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        TRAINERS[trainer](model, data, **options)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(slot.is_placeholder for slot in model.find())


@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        (te.Bernoulli(), 0.5, "row 2, column 0. A Bernoulli"),
        (
            te.Mixture(te.Categorical(n_categories=3), 2),
            3,
            "row 2, column 0. The categories are 0 to 2",
        ),
        (te.Poisson(), -1, "row 2, column 0. A Poisson"),
        (te.Categorical(probs=[0.5, 0.5, 0.0]), 2, "Row 2, .* has probability 0"),
    ],
)
def test_values_outside_the_support(model, value, message):
    x, before = [0.0, 1.0, value, 1.0], values(model)
    assert model(x)[2] == -torch.inf and model([torch.nan]).isnan()
    with pytest.raises(ValueError, match=message):
        te.em(model, x)
    assert_close(values(model), before, atol=0, rtol=0)
    assert model.dtype == torch.float32


def test_a_fresh_model_takes_the_datas_dtype_and_keeps_its_exact_start():
    model = te.Normal(mean=0.1, covariance=1.0)
    parameters = list(model.parameters())
    te.em(model, np.arange(5.0), max_iter=0)
    assert model.mean.item() == 0.1 and all(a is b for a, b in zip(parameters, model.parameters()))
    for pinned in (te.Normal(dtype=torch.float32), te.Normal().float()):
        te.em(pinned, np.arange(5.0))
        assert pinned.dtype == torch.float32


def test_large_integers_are_not_rounded():
    model = te.Normal()
    te.em(model, 10**12 + np.array([0, 1, 2]))
    assert model.covariance.item() == pytest.approx(2 / 3)


@pytest.mark.parametrize("x", [1e9 + CLEAN, 1e300 * CLEAN, 1e-60 * CLEAN])
def test_a_float32_model_refuses_what_it_cannot_resolve(x):
    with pytest.raises(ValueError, match=r"cannot resolve column 0.*model.double\(\)"):
        te.em(te.GaussianMixture(2, 2, dtype=torch.float32), x)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_the_scale_of_the_weights_does_not_matter(scale, backend):
    models = [te.GaussianMixture(2, 2) for _ in range(2)]
    for model, factor in zip(models, (1.0, scale)):
        te.em(model, CLEAN.float(), sample_weight=factor * WEIGHT.double(), seed=0, backend=backend)
    assert_close(models[0](CLEAN), models[1](CLEAN))


def test_m_step_and_predict_refuse_nan():
    model = started()
    with pytest.raises(ValueError, match="NaN"):
        model.m_step(model.e_step(with_entry(torch.nan)))
    with pytest.raises(ValueError, match="negative weights"):
        model.m_step(model.e_step(CLEAN, sample_weight=WEIGHT - 1))
    assert_close(values(model), values(started()))
    with pytest.raises(ValueError, match="Row 7"):
        model.predict(with_entry(torch.nan))


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (te.Gamma(n_features=2), 1.0, 0.0),
        (te.Beta(n_features=2), 0.5, 1.0),
        (te.Dirichlet(n_features=2), 0.5, -0.5),
        (te.Binomial(total_count=[9, 3]), 1.0, 4.0),
        (te.Multinomial(n_features=2), 1.0, 0.5),
        (te.NegativeBinomial(n_features=2), 1.0, -1.0),
        (te.LogNormal(n_features=2), 1.0, -1.0),
        (te.from_torch(torch.distributions.HalfNormal, n_features=2), 1.0, -1.0),
        (te.Product([te.Normal(), te.Poisson()]), 1.0, 0.5),
        (te.Censored(te.Weibull()), 1.0, 2.0),
        (te.Mixture([te.PointMass(n_features=2), te.Exponential(n_features=2)]), 1.0, -1.0),
        (te.Mixture([te.Uniform(low=[0, 0], high=2), te.Exponential(n_features=2)]), 1.0, -1.0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unsupported_values_are_named_by_row_and_column(model, good, bad):
    x = torch.full((30, 2), good)
    x[17, 1] = bad
    shape = {te.Gamma: "concentration", te.Beta: "concentration0"}.get(type(model))
    unbounded = shape and getattr(model, shape)[1] < 1  # at that end of the support
    assert model(x)[17] == (torch.inf if unbounded else -torch.inf)
    for one in (model, te.Mixture(model, 2)):
        with pytest.raises(ValueError, match=r"[Rr]ow 17, column 1"):
            te.mle(one, x)
        assert all(slot.is_placeholder or slot.frozen for slot in one.find())
