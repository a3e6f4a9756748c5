"""Ordinary inputs that break mixture libraries, for each covariance type, trainer and kernel."""

import warnings

import numpy as np
import pytest
import torch
from zoo import COVARIANCE_TYPES, TRAINERS, in_shape

import torchem as te

Z = np.random.default_rng(0).standard_normal((400, 3))
Y = np.repeat([0, 1], 200)
B = Z + 8 * Y[:, None]
# The other trainers use the kernels as these two do: for statistics, or for gradients.
SETTINGS = [(trainer, "cpu", "numba") for trainer in ("em", "mle")]
SETTINGS += [(trainer, "cpu", "auto") for trainer in TRAINERS]
if torch.cuda.is_available():
    on_cuda = [("em", "auto"), ("mle", "auto"), ("em", "triton")]
    SETTINGS += [pytest.param((t, "cuda", b), marks=pytest.mark.gpu) for t, b in on_cuda]


@pytest.fixture(params=COVARIANCE_TYPES)
def kind(request):
    return request.param


@pytest.fixture(params=SETTINGS, ids="-".join)
def fit(request, kind):
    trainer, device, backend = request.param
    if kind not in ("full", "diag") and (trainer, backend) in (("gem", "auto"), ("mle", "numba")):
        pytest.skip("the other settings cover this kind's M-step, gradient and kernel")

    def fit(x, k=2, **values):
        model = te.GaussianMixture(k, x.shape[1], kind, **values)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = TRAINERS[trainer](model, torch.as_tensor(x, device=device), backend=backend)
        assert len(caught) == bool(result.repairs or not result.converged)
        assert all(
            value.isfinite().all() for value in (*model.parameters(), model(x), result.history)
        )
        assert result.converged
        assert result.history[1:].diff().gt(-1e-5 * (result.history[-1].abs() + x.size)).all()
        return model.cpu(), result

    return fit


def assert_labels(model, x, y=Y):
    labels = model.predict(x).numpy()
    order = [labels[y == group][0] for group in np.unique(y)]
    assert len(set(order)) == len(order) and (labels == np.array(order)[y]).all()
    return order


def assert_right(model, x, kind, y=Y):
    order, groups = assert_labels(model, x, y), [x[y == g].astype(float) for g in np.unique(y)]
    full = np.array([np.cov(group.T, bias=True) for group in groups])
    expected = in_shape(full, kind, [len(group) for group in groups])
    found = model.covariances.detach().numpy()
    found = found if kind.startswith("tied") else found[order]
    if kind in ("full", "tied"):
        found, expected = (np.diagonal(v, axis1=-2, axis2=-1) for v in (found, expected))
    np.testing.assert_allclose(found, expected, 1e-3)


def kinds(result):
    return {repair.kind for repair in result.repairs}


@pytest.mark.parametrize(
    "x",
    [B + 1e3, B + 1e6, B * 1e-6, B * 1e9, B * 1e-15, B * 1e18, Z + 1e4 * Y[:, None]],
    ids=["+1e3", "+1e6", "*1e-6", "*1e9", "*1e-15", "*1e18", "far-apart"],
)
def test_offsets_and_units_in_float32(fit, kind, x):
    model, result = fit(x.astype(np.float32))
    assert_right(model, x.astype(np.float32), kind)
    assert not result.repairs


def test_columns_in_different_units(fit, kind):
    if kind.endswith("spherical"):
        pytest.skip("a spherical covariance needs columns of one scale")
    x = ((Z + np.outer(10 * Y, [1, 0, 0])) * [1e-4, 1, 1e4]).astype(np.float32)
    assert_right(fit(x)[0], x, kind)


def test_the_fit_of_transformed_data_is_the_transformed_fit(fit, kind):
    x = Z + 2.5 * Y[:, None]
    scale = np.full(3, 1e-5) if kind.endswith("spherical") else np.array([1e-5, 3.0, 1e6])
    torch.manual_seed(1)
    plain, first = fit(x)
    torch.manual_seed(1)
    moved, second = fit(scale * (x + 100))
    np.testing.assert_allclose(
        moved.means.detach().numpy() / scale - 100, plain.means.detach(), atol=1e-3
    )
    assert second.log_likelihood + 400 * np.log(scale).sum() == pytest.approx(first.log_likelihood)


@pytest.mark.parametrize("constant", [0.0, 7.3, 1e6])
def test_a_constant_column(fit, kind, constant):
    x = np.c_[B, np.full(400, constant)].astype(np.float32)
    model, result = fit(x)
    assert_labels(model, x)
    assert kinds(result) == (set() if kind.endswith("spherical") else {"floor"})


def test_a_column_that_is_the_sum_of_two_others(fit, kind):
    x = (100 * np.c_[B[:, :2], B[:, 0] + B[:, 1], B[:, 2]]).astype(np.float32)
    model, result = fit(x)
    assert_labels(model, x)
    assert kinds(result) == ({"floor"} if kind in ("full", "tied") else set())
    te.GaussianMixture(2, 4, kind, covariances=model.covariances.detach())


def test_a_group_of_copies(fit, kind):
    x = np.where(Y[:, None], B[-1], B).astype(np.float32)
    model, result = fit(x)
    assert_labels(model, x)
    assert kinds(result) == (set() if kind.startswith("tied") else {"floor"})


@pytest.mark.parametrize("rectified", [False, True])
def test_more_columns_than_rows(fit, kind, rectified):
    x = np.random.default_rng(1).standard_normal((20, 50)).astype(np.float32)
    _, result = fit(np.maximum(x - 1, 0) if rectified else x)
    if kind in ("full", "tied") or (rectified and kind == "diag"):
        assert "floor" in kinds(result)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(6))
def test_the_m_step_is_the_maximum_on_wide_data(dtype, seed):
    """Regressions on almost as many columns as rows have huge coefficients."""
    rng = np.random.default_rng(seed)
    x = rng.random((15, 30)).repeat(rng.integers(1, 4, 15), 0).astype(dtype)
    model = te.GaussianMixture(1, 30)
    with pytest.warns(te.FitWarning, match="floor"):
        fits = te.em(model, x), te.mle(model, x)
    assert fits[0].converged and fits[1].log_likelihood - fits[0].log_likelihood < 0.1


def test_more_components_than_distinct_points(fit):
    y = np.arange(300) % 3
    x = B[[0, 1, 399]][y].astype(np.float32)
    model, result = fit(x, 5)
    assert_labels(model, x, y)
    assert (model.weights > 1e-4).sum() == 3 and kinds(result) == {"empty", "floor"}


def test_one_far_outlier(fit, kind):
    x, y = np.r_[B, np.full((1, 3), 1e6)].astype(np.float32), np.r_[Y, 2]
    model, result = fit(x)
    assert_labels(model, x, y // 2)
    model, result = fit(x, 3)
    if kind.startswith("tied"):
        assert_right(model, x, kind, y)
    else:
        assert_right(model, x[:400], kind)
        assert result.repairs == (("floor", "components.covariance", ((model.predict(x)[-1],),)),)


def test_a_start_with_one_mean_far_away(fit, kind):
    x = B.astype(np.float32)
    model, result = fit(x, 3, means=[[0.0] * 3, [8.0] * 3, [500.0] * 3])
    assert_right(model, x, kind)
    assert result.repairs == (("empty", "weights", ((2,),)),)
    assert (model.means[2] == 500).all()


def test_a_start_in_the_wrong_units(fit, kind):
    x = (1e4 * B + 1e5).astype(np.float32)
    assert_right(fit(x, means=x[[0, -1]], covariances=1.0)[0], x, kind)


@pytest.mark.parametrize("kind", ["full", "spherical", "tied"])  # one column has no other kinds
def test_a_slow_problem_ends_at_its_optimum(fit, kind):
    rng = np.random.default_rng(2)
    x = np.r_[rng.normal(size=1600), rng.normal(2.5, size=400)][:, None]
    model, result = fit(x)
    further = te.em(model, x, accelerate=False, max_iter=150, tol=0).log_likelihood
    assert further - result.log_likelihood < 5e-4


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_millions_of_float32_rows(kind, backend, device):
    x = np.tile((B + 1e3).astype(np.float32), (5000, 1))
    model = te.GaussianMixture(2, 3, kind, means=x[[0, 399]], device=device)
    result = te.em(model, x, backend=backend)
    assert_right(model.cpu(), x[:400], kind)
    assert result.log_likelihood == pytest.approx(5000 * model.double()(x[:400]).sum().item(), 1e-6)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_one_step_from_a_distant_placeholder_is_the_closed_form(backend):
    x = (Z + 1e4 * Y[:, None] + 1e5).astype(np.float32)
    model = te.Normal(n_features=3)
    model.m_step(model.e_step(x, backend=backend))
    expected = np.linalg.eigvalsh(np.cov(x.T.astype(float), bias=True))
    np.testing.assert_allclose(
        np.linalg.eigvalsh(model.double().covariance.detach()), expected, 1e-3
    )


def test_a_narrow_cluster_inside_a_wide_one_is_not_floored():
    x = np.where(Y[:, None], 1e-5 * Z, Z)
    model = te.GaussianMixture(2, 3)
    te.em(model, x)
    assert_right(model, x, "full")


@pytest.mark.parametrize(("k", "distance"), [(12, 1e4), (100, 1e4), (40, 1e9)])
def test_unit_variances_survive_among_many_distant_clusters(kind, k, distance):
    rng, y = np.random.default_rng(0), np.arange(40 * k) % k
    x = rng.normal(size=(len(y), 2)) + distance * rng.normal(size=(k, 2))[y]
    x = x.astype(np.float32 if distance < 1e5 else np.float64)
    model = te.GaussianMixture(k, 2, kind)
    te.em(model, x)
    assert_right(model, x, kind, y)


def test_an_empty_component_is_reported_under_frozen_weights():
    model = te.GaussianMixture(means=[[0.0] * 3, [8.0] * 3, [500.0] * 3]).freeze("weights")
    with pytest.warns(te.FitWarning, match="Component 2 is empty"):
        te.em(model, B)
