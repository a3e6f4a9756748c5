"""What every family and composition must satisfy."""

import copy
import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from zoo import TRAINERS, ZOO, Specimen, textbook, values

import torchem as te


@pytest.fixture(params=ZOO)
def it(request, device):
    return Specimen(request.param, device)


def test_density_matches_scipy(it):
    np.testing.assert_allclose(it.truth(it.x).detach().cpu(), it.oracle(it.x.cpu().numpy()), 1e-6)


def test_rows_keep_their_shape(it):
    x = it.x[:6]
    assert_close(it.truth(x.view(2, 3, -1)), it.truth(x).view(2, 3))
    assert it.truth(x[:0]).shape == (0,)


def test_sampler_follows_the_density(it):
    """The score has mean zero, and another model's likelihood ratio has mean one."""
    x = it.truth.sample(40_000)
    for gradient in torch.autograd.grad(it.truth(x).mean(), list(it.truth.parameters())):
        assert gradient.abs().max() < 0.03
    assert abs((it.nearby()(x) - it.truth(x)).exp().mean() - 1) < 0.15


def test_gradient_of_q_vanishes_after_an_m_step(it):
    paths = list(it.truth.named_slots())
    for size in range(len(paths)):
        for frozen in itertools.combinations(paths, size):
            model = it.nearby()
            for path in frozen:
                model.freeze(path)
            before = copy.deepcopy(model)
            model.m_step(model.e_step(it.x))
            free = [parameter for parameter in model.parameters() if parameter.requires_grad]
            for gradient in torch.autograd.grad(te.q_function(model, it.x, before), free):
                assert gradient.abs().max() < 1e-7
            assert all(torch.equal(values(model)[path], values(before)[path]) for path in frozen)


def test_free_energy_rises_in_both_steps_and_touches_the_likelihood(it):
    model, reached = it.nearby(), -torch.inf
    for _ in range(4):
        after_e = te.free_energy(model, it.x)
        assert_close(after_e, model(it.x).sum())
        before = copy.deepcopy(model)
        model.m_step(model.e_step(it.x))
        after_m = te.free_energy(model, it.x, before)
        assert reached - 1e-8 <= after_e <= after_m + 1e-8 <= model(it.x).sum() + 2e-8
        reached = after_m


def test_trainers_are_monotone_and_agree(it):
    start, optima = it.nearby(), []
    for train in TRAINERS.values():
        model = copy.deepcopy(start)
        fit = train(model, it.x)
        assert fit.converged and fit.history.diff().min() > -1e-8
        assert_close(fit.history[0], start(it.x).sum().cpu())
        assert_close(fit.log_likelihood, model(it.x).sum().cpu())
        optima.append(fit.log_likelihood.item())
    assert np.ptp(optima) < 1e-4


def test_fit_is_near_the_truth_and_the_start_is_not(it):
    model, held_out = it.fresh(), it.truth.sample(5000)
    assert (it.truth(held_out) - model(held_out)).mean() > 0.15
    te.em(model, it.x)
    assert (it.truth(held_out) - model(held_out)).mean() < 0.04


def test_integer_weights_equal_repeated_rows(it):
    model, counts = it.nearby(), torch.randint(4, (len(it.x),), device=it.device)
    repeated = it.x.repeat_interleave(counts, 0)
    assert_close(textbook(model, it.x, sample_weight=counts), textbook(model, repeated))
    assert_close(model(it.x, sample_weight=counts).sum(), model(repeated).sum())


def test_chunked_equals_whole(it):
    model = it.nearby()
    expected = textbook(model, it.x, 1)
    parts = it.x[it.x[:, 0].argsort()].split([1, 250, 1, 348])
    assert_close(textbook(model, list(parts), 1), expected)
    model.m_step(0.5 * sum(model.e_step(part) for part in parts))
    assert_close(values(model), expected)


def test_batched_equals_looped(it):
    models, batch = [it.nearby() for _ in range(3)], it.truth.repeated(0, 3)
    with torch.no_grad():
        for stacked, *parts in zip(*(model.parameters() for model in [batch, *models])):
            stacked.copy_(torch.stack(parts))
    assert_close(batch(it.x), torch.stack([model(it.x) for model in models], 1))
    for train in TRAINERS.values():
        together = train(copy.deepcopy(batch), it.x, max_iter=4, tol=0).history
        apart = [train(copy.deepcopy(model), it.x, max_iter=4, tol=0).history for model in models]
        assert_close(together, torch.stack(apart, 1))


def test_a_fresh_batch_fits_each_model(it):
    batch = it.fresh().repeated(0, 2)
    expected = te.em(it.fresh(), it.x).log_likelihood
    assert_close(te.em(batch, it.x).log_likelihood, expected.expand(2), atol=0.01, rtol=0)
    assert batch.sample(5).shape == (5, 2, it.x.shape[1])


def test_values_are_the_fixed_point_of_their_own_statistics(it):
    model, own = it.nearby(), it.truth.as_statistics(it.truth.e_step(it.x))
    model.m_step(own)
    assert_close(values(model), values(it.truth))


def test_saving_and_copying_keep_the_scores(it):
    model, file = it.fresh(), io.BytesIO()
    first = te.em(model, it.x)
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = it.fresh()
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(it.x), model(it.x))
        assert_close(te.em(other, it.x).history[0], first.log_likelihood)


def test_float32_agrees_with_float64(it):
    model = it.nearby()
    narrow = textbook(copy.deepcopy(model).float(), it.x.float())
    assert_close(narrow, textbook(model, it.x), atol=1e-5, rtol=1e-5)


def test_natural_step_inverts_the_information(it):
    model = it.nearby()
    with torch.no_grad():
        information = model.information(it.x.new_tensor(600.0))
    for slot, gradient in zip(
        model.find(), torch.autograd.grad(model(it.x).sum(), [s.raw for s in model.find()])
    ):
        small = 1e-3 * gradient
        assert_close(information[slot].times(information[slot].step(small)), small)
