"""Large samples, which NumPy and the kernels draw on several threads."""

import numpy as np
import pytest
import torch
from scipy import stats
from test_kernels import specimen
from torch.testing import assert_close
from zoo import COVARIANCE_TYPES

import torchem as te
from torchem.draws import draw, log_gamma_draws
from torchem.kernels.cpu.sampling import count_below
from torchem.kernels.cpu.standard import LANES, fill
from torchem.special import log_factorial

LAWS = {"normal": stats.norm, "uniform": stats.uniform, "exponential": stats.expon}


@pytest.mark.parametrize("n", [40_001, 100_001])
@pytest.mark.parametrize("kind", LAWS)
def test_standard_values_follow_their_law_and_never_repeat(kind, n):
    values = draw(kind, (n,), torch.float64, torch.device("cpu"), None)
    assert stats.kstest(values, LAWS[kind].cdf).pvalue > 0.01 and len(values.unique()) == n


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", LAWS)
def test_the_kernels_values_have_their_tails_and_no_correlation_at_any_lag(kind, dtype):
    n = 1 << 21
    ranks = LAWS[kind].cdf(fill(kind, torch.empty(n, dtype=dtype), None).double().numpy())
    assert ranks.min() > 0 and ranks.max() < 1
    edges = np.array([0, 1e-5, 1e-3, *np.linspace(0.02, 0.98, 49), 1 - 1e-3, 1 - 1e-5, 1])
    assert stats.chisquare(np.histogram(ranks, edges)[0], n * np.diff(edges)).pvalue > 0.001
    for series in (ranks, abs(ranks - 0.5)):  # the two normals of a pair share a radius
        spectrum = abs(np.fft.rfft(stats.zscore(series))) ** 2
        assert abs(np.fft.irfft(spectrum)[1:]).max() < 6 * n**0.5


def test_each_lane_of_the_kernel_is_numpys_generator():
    values = fill("uniform", torch.empty(4096, dtype=torch.float64), torch.manual_seed(3))
    states = torch.empty(3, LANES, dtype=torch.int64)
    states.random_(-(2**63), None, generator=torch.manual_seed(3))
    for state, lane in zip(states.T.numpy(), values.view(-1, LANES).T):
        source = np.random.SFC64()
        source.state |= {"state": {"state": np.append(state, 0).view(np.uint64)}}
        fractions = (source.random_raw(len(lane)) % 2**52 + 0.5) / 2**52
        np.testing.assert_array_equal(lane, fractions)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-6), (torch.float64, 1e-14)])
def test_the_kernels_transforms_are_exact_to_rounding(dtype, error):
    uniform, waits, normal = (
        fill(kind, torch.empty(64, 2, 512, dtype=dtype), torch.manual_seed(1)).double()
        for kind in ("uniform", "exponential", "normal")
    )
    assert_close(waits, -uniform.log(), atol=0, rtol=error / 8)
    pairs = torch.polar((-2 * uniform[:, 0].log()).sqrt(), 2 * torch.pi * (uniform[:, 1] - 0.5))
    assert_close(normal, torch.stack([pairs.real, pairs.imag], 1), atol=error, rtol=0)


def test_gamma_draws_at_any_shape():
    shapes = torch.tensor([1e-3, 0.5, 40.0], dtype=torch.float64)
    for shape, logs in zip(shapes, log_gamma_draws(shapes.expand(20_000, -1), None).T):
        assert stats.kstest(logs, stats.loggamma(shape.item()).cdf).pvalue > 0.01


def test_many_counts_in_chunks():
    rates = [0.0, 0.3, 40.0, 1e7]
    for rate, counts in zip(rates, te.Poisson(rate=np.array(rates)).sample(140_000).T):
        assert counts.mean() == pytest.approx(rate, abs=4 * (rate / 140_000) ** 0.5)
        assert counts.var() == pytest.approx(rate, rel=0.04)


MEANS = np.array([[1e-3, 0.3], [7.0, 19.0]])
COUNTS = {
    "poisson": (lambda: te.Poisson(rate=MEANS), stats.poisson(MEANS)),
    "binomial": (
        lambda: te.Binomial(total_count=[1, 40], probs=MEANS / 20),
        stats.binom([1, 40], MEANS / 20),
    ),
    "negative-binomial": (
        lambda: te.NegativeBinomial(mean=MEANS, dispersion=0.5),
        stats.nbinom(0.5, 0.5 / (0.5 + MEANS)),
    ),
}


@pytest.mark.parametrize("name", COUNTS)
def test_many_small_counts_come_from_a_table_of_their_whole_law(name):
    model, law = COUNTS[name][0](), COUNTS[name][1]
    steps = model._count_steps().detach().view(2, 2, -1).numpy()
    size = steps.shape[-1]
    expected = law.cdf(np.arange(size)[:, None, None])
    np.testing.assert_allclose(np.moveaxis(steps, -1, 0), expected, atol=1e-13)
    assert law.sf(size - 1).max() < 1e-16
    assert (abs(model.sample(40_000).numpy().mean(0) - law.mean()) < 4 * law.std() / 200).all()


def test_many_draws_of_several_trials():
    probs = np.array([0.2, 0.0, 0.8])
    for family in (te.Binomial, te.Multinomial):
        counts = family(total_count=50, probs=probs).sample(20_000).numpy()
        assert counts.mean(0) == pytest.approx(50 * probs, abs=0.1)
        assert counts.var(0) == pytest.approx(50 * probs * (1 - probs), rel=0.05)


def test_a_seed_gives_the_same_draws_on_any_threads(two_threads):
    model = te.GaussianMixture(3, 2, dtype=torch.float64)
    state, both = torch.get_rng_state(), model.sample(100_000, seed=1)
    torch.set_num_threads(1)
    assert torch.equal(model.sample(100_000, seed=1), both)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(model.sample(100_000), model.sample(100_000))


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_each_component_gets_its_own_mean_and_covariance(kind):
    normal = specimen(1, 3, 4, 5, kind, torch.float64, batch=(2,))[0].components
    x, expected = normal.sample(30_000), normal.to_torch()
    assert_close(x.mean(0), normal.mean, atol=0.05, rtol=0)
    assert_close(x.var(0), expected.variance, atol=0, rtol=0.05)
    assert (expected.log_prob(x).mean(0) + expected.entropy()).abs().max() < 0.03


@pytest.mark.parametrize("k", [1, 2, 7, 1000])
def test_choices_equal_torch_and_pass_over_zeros(k):
    steps = (torch.rand(4, 3, k).double() * (torch.arange(k) % 3 != 1)).cumsum(-1)
    steps, index = steps / steps[..., -1:], torch.randint(4, (1500,))
    values = torch.rand(1500, 3).double()
    values[::2] = steps[index[::2], :, 0] % 1  # exactly on a step
    expected = torch.searchsorted(steps[index], values[..., None], right=True)[..., 0]
    assert torch.equal(count_below(steps, index, values), expected)


def test_looked_up_factorials():
    counts = torch.randint(500, (3000, 4))
    assert_close(
        log_factorial(counts.float()), (counts + 1.0).double().lgamma(), atol=0, rtol=1e-15
    )
