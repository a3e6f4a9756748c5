"""DataFrames are matched by their columns' names, where the fit had names too."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import torchem as te

pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 3)) * [1, 5, 20] + np.outer(np.arange(200) % 2, [6, 0, 0])
COLUMNS = dict(zip(["a", "b*", "^c.*$"], X.T))
REVERSED = dict(reversed(COLUMNS.items()))
FRAMES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])


def fits(frame):
    table = frame(COLUMNS)
    yield lambda model: te.em(model, table)
    yield lambda model: te.mle(model, {"x": table})
    yield lambda model: te.em(model, [table[:120], frame(REVERSED)[120:]])
    yield lambda model: te.GEMTrainer(model).fit(table, epochs=1, batch_size=100)
    yield lambda model: te.GEMTrainer(model).step(table)
    yield lambda model: te.OnlineEM(model).step(table)


@FRAMES
def test_every_call_matches_names_after_any_trainer(frame):
    for fit in fits(frame):
        fit(model := te.GaussianMixture(2, 3))
        assert model.means[:, 0].max().item() == pytest.approx(6, abs=0.5)
        calls = (
            model,
            model.posterior,
            model.predict,
            model.impute,
            model.components.mahalanobis,
            lambda x: model.e_step(x).log_likelihood,
            lambda x: te.bic(model, x),
        )
        for call in calls:
            for other in (pd.DataFrame(REVERSED), pl.DataFrame({"id": ["s"] * 200, **REVERSED})):
                assert torch.equal(call(other), call(X))


@FRAMES
def test_names_survive_saving(frame, tmp_path):
    from safetensors.torch import load_file, save_file

    te.em(model := te.GaussianMixture(2, 3), frame(COLUMNS), checkpoint=tmp_path / "fit.pt")
    save_file(nn.Sequential(model).state_dict(), tmp_path / "weights")
    (loaded := nn.Sequential(te.GaussianMixture(2, 3))).load_state_dict(
        load_file(tmp_path / "weights")
    )
    te.em(resumed := te.GaussianMixture(2, 3), frame(COLUMNS), checkpoint=tmp_path / "fit.pt")
    for copy in (loaded, resumed, pickle.loads(pickle.dumps(model))):
        assert torch.equal(copy(frame(REVERSED)), model(X))
    te.em(unnamed := te.GaussianMixture(2, 3), X)
    model.load_state_dict(unnamed.state_dict())
    assert torch.equal(model(frame(REVERSED)), unnamed(X[:, ::-1]))


@FRAMES
def test_covariates_are_matched_too(frame):
    y, other = X @ [1, 2, 3] + RANDOM.normal(size=200), frame(REVERSED)
    model = te.Normal(mean=nn.Linear(3, 1))
    first = te.em(model, y, given=frame(COLUMNS), validation={"x": y, "given": other})
    assert first.held_out[-1].item() == pytest.approx(first.log_likelihood.item() / 200, abs=1e-4)
    assert torch.equal(model.expectation(other), model.expectation(X))
    assert torch.equal(model.sample(given=other, seed=0), model.sample(given=X, seed=0))
    assert te.infer(model, y, given=other).status == "maximum"
    te.em(model, y, given=other)
    assert model.mean.weight[0].tolist() == pytest.approx([1, 2, 3], abs=0.1)


@FRAMES
def test_sequences_parts_and_encoders(frame):
    table, other = frame(COLUMNS), frame(REVERSED)
    te.em(hmm := te.HMM(te.Normal(n_features=3), 2), [table[:90], other[90:]])
    assert torch.equal(hmm([other[:50], table[50:]]), hmm([X[:50], X[50:]]))
    te.em(model := te.GaussianMixture(2, 3), table)
    assert torch.equal(model.marginal([2, 0])(table), model.marginal([2, 0])(X[:, [2, 0]]))
    by_name, by_place = model.condition([1], other[:3]), model.condition([1], X[:3, 1:2])
    assert torch.equal(by_name(other), by_place(X[:, [0, 2]]))
    trainer = te.GEMTrainer(te.Normal(n_features=2), encoder=nn.Linear(3, 2).requires_grad_(False))
    trainer.fit(table)
    assert torch.equal(trainer.encode(other), trainer.encode(X))


@FRAMES
def test_an_absent_column_is_named_and_a_failed_fit_keeps_no_names(frame):
    model = te.Mixture(te.Bernoulli(probs=[[0.0] * 3, [0.0] * 3]))
    with pytest.raises(ValueError, match="probability 0"):
        te.em(model, frame({name: values > 0 for name, values in COLUMNS.items()}))
    assert model(frame({"p": [0], "q": [0], "r": [0]})).item() == 0
    te.em(model := te.Normal(n_features=3), frame(COLUMNS))
    with pytest.raises(ValueError, match=r"lacks the column\(s\) \['a'\].*to_numpy"):
        model(frame({"z" if name == "a" else name: values for name, values in COLUMNS.items()}))


def test_numbered_or_repeated_columns_are_read_by_position():
    te.em(model := te.Normal(n_features=3), pd.DataFrame(COLUMNS))
    for columns in ([2, 1, 0], ["a", "a", "b"]):
        assert torch.equal(model(pd.DataFrame(X, columns=columns)), model(X))
