"""Many small fits at once."""

import copy

import pytest
import torch
from test_hmm import Chained
from torch.testing import assert_close
from zoo import ZOO, Specimen, gem, has_m_step, textbook, values

import torchem as te

NAMES = [name for name in ZOO if not name.startswith("gmm") or name == "gmm-tied"]
# Ragged, in no order, and with no rows for the last model.
GROUPS = torch.tensor([0] * 5 + [1, 1, 2, 0, 2]).repeat(60)


def batch_of(it, count):
    models, batch = [it.nearby() for _ in range(count)], it.truth.repeated(0, count)
    with torch.no_grad():
        for stacked, *parts in zip(*(model.parameters() for model in [batch, *models])):
            stacked.copy_(torch.stack(parts))
    return models, batch


@pytest.mark.parametrize("name", NAMES)
def test_grouped_equals_looped(name, device):
    it = Specimen(name, device)
    (models, batch), own = batch_of(it, 4), (GROUPS == 1).to(device)
    for call in ["forward", *(["posterior", "predict"] if isinstance(batch, te.Mixture) else [])]:
        found = getattr(batch, call)(it.x, groups=GROUPS, **it.given)
        assert_close(found[own], getattr(models[1], call)(it.x[own], **it.given_at(own)))
    if has_m_step(batch):
        together = textbook(batch, it.x, groups=GROUPS, **it.given)
        assert_close(
            {k: v[1] for k, v in together.items()},
            textbook(models[1], it.x[own], **it.given_at(own)),
        )
        assert_close({k: v[3] for k, v in together.items()}, values(models[3]))


@pytest.mark.parametrize("name", NAMES)
def test_each_group_gets_its_own_start(name):
    it, groups = Specimen(name, "cpu"), torch.arange(600) % 2
    fit = it.train(it.fresh().repeated(0, 2), it.x, groups=groups, tol=1e-3, **it.given)
    truth = it.truth(it.x, **it.given).view(-1, 2).sum(0)
    assert fit.statuses == ("converged",) * 2 and (fit.log_likelihood > truth - 0.01).all()


@pytest.mark.parametrize("train", [te.em, te.mle])
def test_groups_in_other_units_and_a_degenerate_one(train):
    it, groups = Specimen("gmm-full", "cpu"), torch.arange(4).repeat_interleave(600)
    x = torch.cat([it.x, 1e3 * it.x + 1e6, it.x / 100, it.x[:1].expand(600, 2)])
    model = te.GaussianMixture(3, 2, batch_shape=4)
    with pytest.warns(te.FitWarning) as caught:
        fit = train(model, x, groups=groups, restarts=2)
    expected = te.em(it.fresh(), it.x).log_likelihood - 1200 * torch.tensor([1, 1e3, 0.01]).log()
    assert_close(fit.log_likelihood[:3], expected.double(), atol=0.01, rtol=0)
    assert fit.statuses[:3] == ("converged",) * 3 and len(caught) == 1
    assert {index[0] for repair in fit.repairs for index in repair.components} == {3}


def test_sequences_go_to_their_own_hmm():
    it, groups = Chained("gmm-full"), torch.arange(12) % 2
    (models, batch), lengths = batch_of(it, 2), it.lengths
    assert_close(
        batch(it.x, lengths=lengths, groups=groups)[1::2],
        models[1](it.x[1::2], lengths=lengths[1::2]),
    )
    assert_close(
        batch.viterbi(it.x, lengths=lengths, groups=groups)[::2],
        models[0].viterbi(it.x[::2], lengths=lengths[::2]),
    )
    expected = gem(copy.deepcopy(models[1]), it.x[1::2], lengths=lengths[1::2]).log_likelihood
    fit = te.em(it.fresh().repeated(0, 2), it.x, lengths=lengths, groups=groups)
    assert_close(fit.log_likelihood[1], expected, atol=0.01, rtol=0)


def test_streamed_groups_equal_those_in_memory():
    it = Specimen("gmm-full", "cpu")
    batch, parts = batch_of(it, 4)[1], zip(it.x.split(7), GROUPS.split(7))
    found = textbook(batch, list(parts), fields=("x", "groups"))
    assert_close(found, textbook(batch, it.x, groups=GROUPS))


@pytest.mark.parametrize(
    ("batch", "groups", "message"),
    [((), [0, 0], "batch_shape"), (2, [0, 2], "groups is 2 at row 1"), (2, [0.5, 1], "row 0")],
)
def test_bad_groups(batch, groups, message):
    model = te.Poisson(batch_shape=batch)
    for call in (model, lambda *data, **aligned: te.em(model, *data, **aligned)):
        with pytest.raises(ValueError, match=message):
            call([1, 2], groups=groups)
