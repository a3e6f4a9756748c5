"""Each compiled backend against the float64 torch path, at awkward sizes."""

import copy
import os
import platform
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from zoo import COVARIANCE_TYPES, textbook, values

import torchem as te
from torchem.kernels import threads
from torchem.kernels.cpu import simd
from torchem.statistics import Bordered, Moments, tensors_of

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Rows, columns, components, and the distance between means.
CPU_SHAPES = [
    (1, 1, 1, 1),
    (67, 2, 3, 1),
    (1500, 7, 5, 0.3),
    (2111, 19, 6, 5),
    (700, 70, 9, 0.1),
    (300, 3, 301, 2),
]
TRITON_SHAPES = [(1, 1, 1, 1), (131, 3, 5, 1), (131, 3, 5, 1e3), (70, 67, 2, 0.1)]
CASES = [
    ("numba", dtype, shape) for dtype in (torch.float32, torch.float64) for shape in CPU_SHAPES
]
CASES += [
    pytest.param(("triton", torch.float32, shape), marks=pytest.mark.gpu) for shape in TRITON_SHAPES
]


def specimen(n, d, k, distance, kind, dtype=torch.float32, batch=()):
    model = te.GaussianMixture(k, d, kind, batch_shape=batch, dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 / d**0.5 * torch.randn_like(parameter)
        model.components.slots["mean"].raw.mul_(distance).add_(50)
    return model, model.sample(n).view(n, -1, d)[:, 0].contiguous()


def close(found, expected, dtype):
    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    scale = expected.abs().max().item() + 1e-30
    assert_close(found.cpu().double() / scale, expected.double() / scale, atol=tolerance, rtol=0)


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}-{case[1].itemsize}-{case[2]}")
def case(request):
    backend, dtype, shape = request.param
    if backend == "triton":
        pytest.importorskip("triton")
        kind = request.node.callspec.params.get("kind", "full")
        if TRITON_DEVICE == "cpu" and kind not in ("full", "diag") and shape != TRITON_SHAPES[1]:
            pytest.skip("the interpreter is slow, and this kind has no kernel of its own")
    return backend, dtype, shape


def placed(model, backend):
    return copy.deepcopy(model).to(TRITON_DEVICE if backend == "triton" else "cpu")


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_inference_and_statistics(case, kind):
    backend, dtype, shape = case
    oracle, x = specimen(*shape, kind, dtype)
    model, wide, weight = placed(oracle, backend), x.double(), torch.rand(len(x))
    close(model(x, backend=backend), oracle(wide, backend="torch"), dtype)
    close(model.components(x, backend=backend), oracle.components(wide, backend="torch"), dtype)
    posterior = oracle.posterior(wide, backend="torch")
    close(model.posterior(x, backend=backend), posterior, dtype)
    chosen = posterior.gather(1, model.predict(x, backend=backend).cpu()[:, None])[:, 0]
    close(chosen, posterior.amax(1), dtype)
    assert model.e_step(x, backend=backend).sums[0].sum().item() == pytest.approx(len(x), 1e-6)
    for part in (lambda m: m, lambda m: m.components):
        found = part(model).e_step(x, sample_weight=weight, backend=backend)
        expected = part(oracle).e_step(wide, sample_weight=weight, backend="torch")
        close(found.log_likelihood, expected.log_likelihood, dtype)
        ours, theirs = (
            s.sums[1] if isinstance(s.sums, tuple) else s.sums for s in (found, expected)
        )
        ours = ours.about(theirs.origin.to(ours.origin.device) + 0.1)
        theirs = theirs.about(theirs.origin + 0.1)
        for name in ("count", "first", "second"):
            close(getattr(ours, name), getattr(theirs, name), dtype)


LINEAR = {
    "bernoulli": lambda d: te.Bernoulli(n_features=d),
    "poisson-gaps": lambda d: te.Poisson(n_features=d, missing=True),
    "gamma": lambda d: te.Gamma(n_features=d),
}
ON_THE_HOST = {
    "categorical": lambda d: te.Categorical(n_categories=3, n_features=d),
    "categorical-gaps": lambda d: te.Categorical(n_categories=40, n_features=d, missing=True),
    "negative-binomial": lambda d: te.NegativeBinomial(n_features=d),
    "laplace": lambda d: te.Laplace(n_features=d),
    "weibull": lambda d: te.Weibull(n_features=d),
    "log-normal": lambda d: te.LogNormal(n_features=d),
    "student": lambda d: te.StudentT(n_features=d),
    "student-tied": lambda d: te.StudentT(n_features=d, covariance_type="tied_spherical"),
    "student-factors": lambda d: te.StudentT(n_features=d, covariance_type="low_rank", rank=2),
    "factors": lambda d: te.Normal(n_features=d, covariance_type="low_rank", rank=1),
    "table": lambda d: te.Product(
        [
            te.Laplace(),
            te.Poisson(),
            te.StudentT(),
            te.Normal(n_features=d),
            te.Categorical(n_categories=3),
            te.LogNormal(),
        ]
    ),
}


def about_one(sums):
    parts = (sums.inputs, sums.outputs) if isinstance(sums, Bordered) else (sums,)
    return sums.about(*(torch.ones_like(part.origin) for part in parts))


def e_step(model, x, weight, backend):
    found = model.e_step(x, sample_weight=weight, backend=backend)
    return [
        found.log_likelihood,
        *tensors_of(tree_map_only((Moments, Bordered), about_one, found.sums)),
    ]


@pytest.mark.parametrize("family", LINEAR | ON_THE_HOST)
def test_other_families_scores_and_statistics(case, family):
    backend, dtype, (n, d, k, _) = case
    if backend == "triton" and family in ON_THE_HOST:
        pytest.skip("only the host has its kernel")
    oracle = te.Mixture((LINEAR | ON_THE_HOST)[family](d), k, dtype=dtype)
    x, weight = oracle.sample(n), torch.rand(n)
    assert oracle.fuses(oracle.read(x, "numba")[0])
    if family.endswith("gaps"):
        x[torch.rand_like(x) < 0.2] = torch.nan
    model, found = placed(oracle, backend), []
    for one, rows, name in ((model, x, backend), (oracle.double(), x.double(), "torch")):
        scores, posterior = (
            one(rows, sample_weight=weight, backend=name),
            one.posterior(rows, backend=name),
        )
        total = scores.sum() + posterior[:, 0].sum()
        by_values = torch.autograd.grad(total, list(one.components.parameters()))
        found.append([scores, posterior, *e_step(one, rows, weight, name), *by_values])
    for ours, theirs in zip(*found):
        close(ours, theirs, dtype)


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("family", LINEAR | ON_THE_HOST)
def test_a_family_alone_and_its_gradient_by_x(family, batch):
    model = (LINEAR | ON_THE_HOST)[family](3).double()
    for size in batch:
        model = model.repeated(0, size, afresh=True)
    x, upstream, found = model.sample(150).view(150, -1, model.n_features)[:, 0], None, []
    for name in ("numba", "torch"):
        rows = x.clone().requires_grad_(not model.discrete and family != "table")
        scores = model(rows, backend=name)
        upstream = torch.randn_like(scores) if upstream is None else upstream
        by = torch.autograd.grad(
            scores, [*model.parameters(), *[rows] * rows.requires_grad], upstream
        )
        found.append([scores, *by, *e_step(model, x, None, name)])
    assert_close(*found)


@pytest.mark.parametrize("family", ["gamma", "laplace", "weibull"])
def test_a_mixture_s_gradient_by_x(case, family):
    backend, dtype, (n, d, k, _) = case
    if backend == "triton" and family in ON_THE_HOST:
        pytest.skip("only the host has its kernel")
    oracle = te.Mixture((LINEAR | ON_THE_HOST)[family](d), k, dtype=dtype)
    x, upstream = oracle.sample(n), torch.randn(n, dtype=dtype)
    found = gradients(placed(oracle, backend), x, upstream, backend)[0]
    close(found, gradients(oracle.double(), x.double(), upstream, "torch")[0], dtype)


def responsibilities(model, x, backend):
    """The posterior as an E-step takes it, with zeros for a row of probability 0."""
    rows, shape = model.read(x, backend)
    return model.present(model.per_row(model.responsibilities, rows), shape)


def test_a_product_keeps_exact_zeros_and_survives_overflow():
    coins, normal = (
        te.Bernoulli(probs=[[0.0], [0.5]]),
        te.Normal(mean=[[0.0], [3.0]], covariance=1.0),
    )
    model = te.Mixture(
        te.Product([coins, normal, te.Categorical(probs=[[[1.0, 0.0]], [[0.5, 0.5]]])])
    )
    x = torch.tensor([[0, 0.1, 0], [1, 0.2, 0], [0, 2, 1], [1, 1e25, 0], [2, 0, 0]])
    for rows in (x[:3], x[:4], x):
        for call in (model, partial(responsibilities, model)):
            assert_close(call(rows, backend="numba"), call(rows, backend="torch"))
    for rows in (x[:3], x[:4]):
        assert_close(*(model.predict(rows, backend=name) for name in ("numba", "torch")))
        assert_close(
            *(e_step(model, rows, None, name) for name in ("numba", "torch")), rtol=1e-5, atol=1e-5
        )
    rows, model = x[:3].double(), model.double()
    assert torch.autograd.gradgradcheck(
        lambda z: model(torch.cat([rows[:, :1], z, rows[:, 2:]], 1), backend="numba"),
        rows[:, 1:2].clone().requires_grad_(),
    )


@pytest.mark.parametrize("family", [te.Normal, te.StudentT])
@pytest.mark.parametrize(("apart", "expands"), [(3, True), (1e7, False)])
def test_wide_low_rank_by_shared_products(family, apart, expands):
    model = te.Mixture(family(n_features=130, covariance_type="low_rank", rank=3), 3).double()
    with torch.no_grad():
        model.components.location.raw.mul_(apart).add_(100)
    x, weight, found = model.sample(200), torch.rand(200), []
    assert model.components._expands(model.read(x, "auto")[0]) == expands
    for size in (200, 100):  # fewer rows take each model's own deviations
        scores = torch.cat([model(rows) for rows in x.split(size)])
        by_values = torch.autograd.grad(scores @ weight.double(), list(model.parameters()))
        stepped = copy.deepcopy(model)
        parts = zip(x.split(size), weight.split(size))
        stepped.m_step(sum(model.e_step(rows, sample_weight=own) for rows, own in parts))
        found.append([scores, *by_values, *stepped.parameters()])
    assert_close(*found)


@pytest.mark.parametrize("family", ON_THE_HOST)
@pytest.mark.parametrize("odd", [torch.nan, -1.0, 0.5, 1e7, 1e30])
def test_other_families_at_odd_rows_in_a_batch(family, odd):
    model = te.Mixture(ON_THE_HOST[family](3), 5, batch_shape=2)
    x = model.sample(9000)[:, 0].index_put_((torch.tensor(7), torch.tensor(1)), torch.tensor(odd))
    for call in (model, model.components, posterior := partial(responsibilities, model)):
        found, expected = (call(x, backend=name) for name in ("numba", "torch"))
        assert_close(found[:7], expected[:7], atol=1e-4, rtol=1e-5)
        if call is not posterior and odd < 1e30:  # a posterior there rests on rounding
            assert_close(found[7], expected[7], atol=1e-4, rtol=1e-5, equal_nan=True)
        assert torch.equal(found.isnan(), expected.isnan())


def test_tables_keep_exact_zeros_and_large_counts():
    table = [[[0.0, 1.0], [0.5, 0.5]], [[0.0, 1.0], [1.0, 0.0]]]
    model = te.Mixture(te.Categorical(probs=table), weights=[0.5, 0.5])
    x = torch.cartesian_prod(*[torch.arange(2.0)] * 2).repeat(50, 1)
    assert_close(model(x, backend="numba").exp()[:4], torch.tensor([0, 0, 0.75, 0.25]))
    assert_close(responsibilities(model, x, "numba"), responsibilities(model, x, "torch"))
    counts = te.Mixture(te.NegativeBinomial(mean=[[1e7, 2.0], [2e7, 9.0]], dispersion=50.0))
    x = counts.double().sample(300)
    assert_close(*(counts.e_step(x, backend=name).sums for name in ("numba", "torch")))


@pytest.mark.parametrize("backend", ["numba", pytest.param("triton", marks=pytest.mark.gpu)])
def test_linear_kernels_keep_exact_zeros(backend):
    pytest.importorskip(backend)
    oracle = te.Mixture(te.Bernoulli(probs=[[0.0, 1.0, 0.5], [0.0, 0.3, 0.0]]), weights=[0.5, 0.5])
    x, model = torch.cartesian_prod(*[torch.arange(2.0)] * 3), placed(oracle, backend)
    assert_close(model(x, backend=backend).cpu(), oracle(x))
    assert_close(responsibilities(model, x, backend).cpu(), responsibilities(oracle, x, "torch"))
    possible = x[oracle(x).isfinite()]
    model.m_step(model.e_step(possible, backend=backend))
    assert_close(values(model), textbook(oracle, possible, 1))


def gradients(model, x, upstream, backend, with_posterior=False):
    x = x.to(model.device).requires_grad_()
    total = (model(x, backend=backend) * upstream.to(model.device)).sum()
    if with_posterior:
        total = total + model.posterior(x, backend=backend)[..., 0].sum()
    return torch.autograd.grad(total, [x, *model.parameters()])


@pytest.mark.parametrize("kind", ["full", "diag", "tied", "tied_spherical"])
def test_backward_of_a_batch_of_models(case, kind):
    backend, dtype, shape = case
    oracle, x = specimen(*shape[:3], min(shape[3], 5), kind, dtype, batch=(2,))
    upstream = torch.randn(len(x), 2, dtype=dtype)
    both = backend == "numba" or (shape == TRITON_SHAPES[1] and "tied" not in kind)
    found = gradients(placed(oracle, backend), x, upstream, backend, both)
    for ours, theirs in zip(found, gradients(oracle.double(), x.double(), upstream, "torch", both)):
        if theirs.abs().max() > 1e-12:  # one component's weight has no gradient
            close(ours, theirs, dtype)


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_second_derivatives_and_posterior_gradients(kind):
    model, x = specimen(5, 2, 3, 1, kind, torch.float64)
    names = [name for name, _ in model.named_parameters()]

    def log_prob(x, *parameters):
        return torch.func.functional_call(
            model, dict(zip(names, parameters)), x, {"backend": "numba"}
        )

    assert torch.autograd.gradgradcheck(log_prob, (x.requires_grad_(), *model.parameters()))
    assert torch.autograd.gradcheck(lambda x: model.posterior(x, backend="numba"), x)


@pytest.mark.parametrize("backend", ["numba", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["full", "diag"])
def test_a_nearly_empty_component_is_as_accurate_as_the_rest(backend, kind):
    pytest.importorskip(backend)
    x = torch.randn(600, 20)
    means = torch.stack([torch.zeros(20), torch.ones(20)])
    oracle = te.GaussianMixture(2, 20, kind, weights=[1, 1e-10], means=means, covariances=1.0)
    found = placed(oracle, backend).e_step(x, backend=backend).sums[1]
    expected = oracle.e_step(x.double(), backend="torch").sums[1]
    assert 0 < expected.count[1] < 1e-6
    close(found.second[1], expected.second[1], torch.float32)


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_the_expanded_torch_path_equals_the_centred_one(kind, device):
    model, x = specimen(500, 6, 50, 1e3, kind)
    model.to(device)
    assert_close(model(x, backend="torch"), model(x.double(), backend="torch"))
    found, expected = (model.e_step(rows, backend="torch").sums[1] for rows in (x, x.double()))
    assert_close(found.about(expected.origin).second, expected.second, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("switch", [te.Mixture, te.HMM])
@pytest.mark.parametrize("family", [te.Normal, te.StudentT, te.Exponential, te.Gamma, te.Laplace])
def test_a_float32_total_resolves_small_gains_in_any_units(switch, family):
    x, model = 1e9 * (torch.rand(100_000, 4) + 0.01), switch(family(n_features=4), 2)
    te.mle(model, x[:500], restarts=1, max_iter=0)
    found, expected = (model.e_step(rows).log_likelihood for rows in (x, x.double()))
    assert abs(found - expected) < 0.03  # the offsets' rounding alone is up to 0.4


def test_a_row_that_overflows_one_laplace_leaves_its_sums_finite():
    model = te.Mixture(te.Laplace(loc=[[0.0], [0.0]], scale=[[1e-12], [1e29]]))
    x = torch.tensor([1e-12, -3e-12, 1e30])
    assert_close(*(model.e_step(x, backend=b).sums for b in ("numba", "torch")), rtol=1e-5, atol=0)


def test_rows_that_overflow_float32_take_the_torch_path():
    model, x = specimen(100, 2, 3, 1, "full")
    x[7] = 1e25
    assert_close(model.posterior(x, backend="numba"), model.posterior(x, backend="torch"))
    assert_close(model.predict(x, backend="numba"), model.predict(x, backend="torch"))
    assert_close(*(model.e_step(x, backend=b).log_likelihood for b in ("numba", "torch")))


@pytest.mark.parametrize("run", [threads._run, threads._on_new_threads])
def test_threads_change_only_the_rounding(two_threads, monkeypatch, run):
    monkeypatch.setattr(threads, "_run", run)
    start, x = specimen(50_001, 9, 7, 1, "full")
    models = [copy.deepcopy(start) for _ in range(3)]
    for model, count in zip(models, (2, 2, 1)):
        torch.set_num_threads(count)
        te.em(model, x, accelerate=False, max_iter=2, tol=0)
        assert torch.get_num_threads() == count
    assert_close(values(models[0]), values(models[1]), atol=0, rtol=0)
    assert_close(values(models[0]), values(models[2]), atol=1e-5, rtol=1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", "+sse2"])
def test_narrower_vectors(features, tmp_path):
    if "avx" in features and simd.REGISTER_BYTES == 32:
        pytest.skip("the host's own width")
    host = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_OPT": "1",  # the vectors are explicit, and compiling takes most of the time
    }
    chosen = "(test_inference or test_backward) and numba-4 and (full or diag) and not tied"
    chosen += " or (test_equal_to_enumeration and numba)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        __file__.replace("test_kernels", "test_chains"),
        "-k",
        chosen,
    ]
    run = subprocess.run(command, env=os.environ | host, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
