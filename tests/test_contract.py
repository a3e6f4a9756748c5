"""What every family and composition must satisfy."""

import copy
import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from zoo import ZOO, Specimen, free, has_m_step, textbook, values

import torchem as te
from torchem.data import Data
from torchem.fitting.problem import Problem
from torchem.parameters import natural_steps, plain_gradients

IN_CLOSED_FORM = [name for name, kind in ZOO.items() if kind.fresh().closed_form_slots()]
with_m_steps = pytest.mark.parametrize("it", IN_CLOSED_FORM, indirect=True)


@pytest.fixture(params=ZOO)
def it(request, device):
    return Specimen(request.param, device)


def probes(model):
    """Whether its steps are scaled by random sums over the rows, so that only optima agree."""
    return any(type(family).curvatures is te.Family.curvatures for family in model.families())


def test_density_matches_scipy(it):
    expected = it.oracle(*(tensor.cpu().numpy() for tensor in (it.x, *it.given.values())))
    np.testing.assert_allclose(it.truth(it.x, **it.given).detach().cpu(), expected, 1e-6, 1e-7)


def test_rows_keep_their_shape(it):
    grid = torch.arange(6, device=it.device).view(2, 3)
    assert_close(it.truth(it.x[grid], **it.given_at(grid)), it.truth(it.x, **it.given)[grid])
    assert it.truth(it.x[:0], **it.given_at(slice(0))).shape == (0,)


def test_sampler_follows_the_density(it):
    """The score has mean zero, and another model's likelihood ratio has mean one."""
    x, given = it.draw(40_000)
    scores = it.truth(x, **given)
    for gradient in torch.autograd.grad(scores.mean(), free(it.truth)):
        assert gradient.abs().max() < 0.03
    assert abs((it.nearby()(x, **given) - scores).exp().mean() - 1) < 0.15


def test_torch_form_has_the_same_density_and_gradients(it):
    whole = it.x.isfinite().all(1)
    x, given = it.x[whole], it.given_at(whole)
    exported = it.truth.to_torch(**given)
    scores = exported.log_prob(x), it.truth(x, **given)
    assert_close(*scores, atol=1e-6, rtol=1e-6)
    gradients = (torch.autograd.grad(score.mean(), free(it.truth)) for score in scores)
    assert_close(*gradients, atol=1e-5, rtol=1e-5)
    assert exported.sample((2,)).shape == (2, *x.shape[not given :])


@with_m_steps
def test_gradient_of_q_vanishes_after_an_m_step(it):
    """With inner latent variables an M-step climbs a lower bound, so there Q only rises."""
    paths = [path for path, slot in it.truth.named_slots().items() if not slot.frozen]
    for size in range(len(paths)):
        for frozen in itertools.combinations(paths, size):
            model = it.nearby()
            for path in frozen:
                model.freeze(path)
            if not (closed := [slot.raw for slot in model.closed_form_slots()]):
                continue
            before = copy.deepcopy(model)
            model.m_step(model.e_step(it.x, **it.given))
            q = te.q_function(model, it.x, before, **it.given)
            assert q > te.q_function(before, it.x, **it.given)
            for gradient in [] if it.inner else torch.autograd.grad(q, closed):
                assert gradient.abs().max() < 1e-7
            assert all(torch.equal(values(model)[path], values(before)[path]) for path in frozen)


def test_free_energy_rises_in_both_steps_and_touches_the_likelihood(it):
    model, reached = it.nearby(), -torch.inf
    for _ in range(4):
        after_e = te.free_energy(model, it.x, **it.given)
        assert_close(after_e, model(it.x, **it.given).sum())
        before = copy.deepcopy(model)
        model.m_step(model.e_step(it.x, **it.given))
        after_m = te.free_energy(model, it.x, before, **it.given)
        assert reached - 1e-8 <= after_e <= after_m + 1e-8 <= model(it.x, **it.given).sum() + 2e-8
        reached = after_m


def test_trainers_are_monotone_and_agree(it):
    start, optima = it.nearby(), []
    for train in it.trainers.values():
        model = copy.deepcopy(start)
        fit = train(model, it.x, **it.given)
        assert fit.converged and fit.history.diff().min() > -1e-8
        assert_close(fit.history[0], start(it.x, **it.given).sum().cpu())
        assert_close(fit.log_likelihood, model(it.x, **it.given).sum().cpu())
        optima.append(fit.log_likelihood.item())
    assert np.ptp(optima) < (0.01 if it.name == "laplace" else 1e-4)  # its likelihood has corners


def test_fit_is_near_the_truth_and_the_start_is_not(it):
    model, (x, given) = it.fresh(), it.draw(5000)
    assert (it.truth(x, **given) - model(x, **given)).mean() > 0.15
    it.train(model, it.x, **it.given)
    assert (it.truth(x, **given) - model(x, **given)).mean() < 0.04 * (1 + it.inner)


def test_integer_weights_equal_repeated_rows(it):
    model, counts = it.nearby(), torch.randint(4, (len(it.x),), device=it.device)
    index = torch.repeat_interleave(counts)
    weighted, repeated = {"sample_weight": counts, **it.given}, it.given_at(index)
    assert_close(model(it.x, **weighted).sum(), model(it.x[index], **repeated).sum())
    if not probes(model):
        assert_close(textbook(model, it.x, **weighted), textbook(model, it.x[index], **repeated))


def test_chunked_equals_whole(it):
    model = it.nearby()
    expected = textbook(model, it.x, 1, **it.given)
    pieces = it.x[:, 0].argsort().split([1, 250, 1, 348])
    parts = [{"x": it.x[index], **it.given_at(index)} for index in pieces]
    if not probes(model):
        assert_close(textbook(model, parts, 1), expected)
    if has_m_step(model):
        model.m_step(0.5 * sum(model.e_step(part) for part in parts))
        assert_close(values(model), expected)


def test_batched_equals_looped(it):
    models, batch = [it.nearby() for _ in range(2)], it.truth.repeated(0, 2)
    with torch.no_grad():
        for stacked, *parts in zip(*(model.parameters() for model in [batch, *models])):
            stacked.copy_(torch.stack(parts))
    expected = torch.stack([model(it.x, **it.given) for model in models], 1)
    assert_close(batch(it.x, **it.given), expected)
    for train in () if probes(batch) else it.trainers.values():
        together, *apart = (
            train(copy.deepcopy(model), it.x, max_iter=4, tol=0, **it.given).history
            for model in (batch, *models)
        )
        assert_close(together, torch.stack(apart, 1))


def test_a_fresh_batch_fits_each_model(it):
    batch = it.fresh().repeated(0, 2)
    expected = it.train(it.fresh(), it.x, **it.given).log_likelihood
    found = it.train(batch, it.x, **it.given).log_likelihood
    assert_close(found, expected.expand(2), atol=0.01, rtol=0)
    draws = batch.sample(() if it.given else 5, **it.given_at(slice(5)))
    assert draws.shape == (5, 2, it.x.shape[1])


@with_m_steps
def test_values_are_the_fixed_point_of_their_own_statistics(it):
    model, own = it.nearby(), it.truth.as_statistics(it.truth.e_step(it.x, **it.given))
    model.m_step(own)
    for ours, theirs in zip(model.closed_form_slots(), it.truth.closed_form_slots()):
        assert_close(ours(), theirs())


def test_saving_and_copying_keep_the_scores(it):
    model, file = it.fresh(), io.BytesIO()
    first = it.train(model, it.x, restarts=1, **it.given)
    torch.save(model.state_dict(), file)
    file.seek(0)
    loaded = it.fresh()
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(it.x, **it.given), model(it.x, **it.given))
        again = it.train(other, it.x, max_iter=0, **it.given)
        assert_close(again.log_likelihood, first.log_likelihood)


def test_float32_agrees_with_float64(it):
    model, given = it.nearby(), {name: value.float() for name, value in it.given.items()}
    narrow = textbook(copy.deepcopy(model).float(), it.x.float(), **given)
    assert_close(narrow, textbook(model, it.x, **it.given), atol=2e-5, rtol=2e-5)


def test_minibatch_steps_approach_the_fit(it):
    model, (x, given) = it.nearby(), it.draw(4000)
    trainer, before = te.GEMTrainer(model), model(x, **given).mean()
    for rows in torch.arange(4000, device=it.device).split(100):
        trainer.step(x[rows], **{name: value[rows] for name, value in given.items()})
    best = it.truth(x, **given).mean()
    assert best - model(x, **given).mean() < 0.4 * (best - before) + 0.005


def test_natural_step_inverts_the_information(it):
    model = it.nearby()
    rows = model.read_batch({"x": it.x, **it.given})
    problem = Problem(model, Data([rows], 600.0, 600, it.x.new_ones(model.n_measured)))
    with torch.no_grad():
        information = problem.information()
        small = [1e-3 * gradient for gradient in problem.gradients(problem.free)[1]]
    steps = natural_steps(information, dict(zip(problem.free, small)))
    assert_close(plain_gradients(information, dict(zip(problem.free, steps))), small)
