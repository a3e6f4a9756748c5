"""Fits that are cut off, and streams."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from test_hmm import Chained
from test_networks import X, adam, autoencoder
from torch.testing import assert_close
from torch.utils.data import DataLoader
from zoo import TRAINERS, Specimen, gem, textbook, values

import torchem as te
from torchem.data import dataset

SAVED = Path(__file__).parent / "saved"


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def bare(train, name="nested"):
    def run(**options):
        it = Specimen(name, "cpu") if name != "hmm" else Chained("gmm-diag")
        model, aligned = it.fresh(), getattr(it, "aligned", None) or it.given
        return train(model, it.x, restarts=1, max_iter=9, tol=0, **aligned, **options), model

    return run


def with_network(data, **settings):
    def run(**options):
        trainer, _ = autoencoder(optimizer=adam, scheduler=halving)
        return trainer.fit(data, validation=X[:50], **settings, **options), trainer.network

    return run


RUNS = {
    **{name: bare(train) for name, train in TRAINERS.items()},
    "adam": bare(lambda model, x, **options: te.mle(model, x, adam, **options)),
    "schedule": bare(
        lambda model, x, **options: te.GEMTrainer(
            model, adam, gradient="weights", scheduler=halving
        ).fit(x, **options)
    ),
    "experts": bare(gem, "experts"),
    "hmm": bare(te.em, "hmm"),
    "whole": with_network(X, max_iter=9, tol=0),
    "epochs": with_network(X, epochs=9, batch_size=200),
    "loader": with_network(DataLoader(X, 200, shuffle=True), epochs=9),
}


def interrupt(progress):
    if progress.n_iter == 5:
        raise KeyboardInterrupt


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_fit_equals_an_unbroken_one(name, tmp_path):
    def run(**options):
        torch.manual_seed(0)
        return RUNS[name](**options)

    saving, seen = {"checkpoint": tmp_path / "new/fit.pt", "checkpoint_seconds": 0}, []
    expected, unbroken = run()
    with pytest.raises(KeyboardInterrupt):
        run(callback=interrupt, **saving)
    for _ in range(2):  # the second finds it finished
        fit, resumed = run(callback=lambda progress: seen.append(progress.n_iter), **saving)
        assert_close(
            (fit.history, fit.held_out, resumed.state_dict()),
            (expected.history, expected.held_out, unbroken.state_dict()),
            rtol=1e-12,
            atol=0,
        )
    assert seen == [5, 6, 7, 8, 9]


KILLED = """
import os, signal, sys, torch, torchem as te
torch.manual_seed(0)
save = torch.save
def torn(contents, file):
    if len(contents["history"]) == int(sys.argv[2]):
        file.write(b"half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    save(contents, file)
torch.save = torn
model, x = te.GaussianMixture(3, 2), torch.randn(300, 2)
te.em(model, x, restarts=1, checkpoint=sys.argv[1], checkpoint_seconds=0)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_a_kill_in_the_middle_of_a_write(tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED, tmp_path / "fit.pt", "8"]).returncode
        == -signal.SIGKILL
    )
    assert len(torch.load(tmp_path / "fit.pt", weights_only=True)["history"]) == 7
    model, x = te.GaussianMixture(3, 2), torch.randn(300, 2)
    torch.manual_seed(0)
    expected = te.em(te.GaussianMixture(3, 2), x := torch.randn(300, 2), restarts=1)
    assert_close(te.em(model, x, checkpoint=tmp_path / "fit.pt").history, expected.history)


def test_bad_files_are_refused_and_kept(tmp_path):
    x, path = torch.randn(100, 2), tmp_path / "fit.pt"
    te.em(te.GaussianMixture(2, 2), x, checkpoint=path)
    whole, model = path.read_bytes(), te.GaussianMixture(2, 2)
    newer, flipped = {**torch.load(path), "torchem_checkpoint": 99}, bytearray(whole)
    flipped[whole.index(torch.load(path)["history"].numpy().tobytes())] ^= 1
    torch.save(newer, tmp_path / "newer.pt")
    cases = [
        (whole[:-200], te.em, model, x, "damaged"),
        (flipped, te.em, model, x, "damaged"),
        ((tmp_path / "newer.pt").read_bytes(), te.em, model, x, "newer torchem"),
        (whole, te.mle, model, x, "its method"),
        (whole, te.em, te.GaussianMixture(3, 2), x, "its model"),
        (whole, te.em, model, x[1:], "number of rows"),
        (whole, te.em, model, x + 1, "the data has changed"),
    ]
    for contents, train, own, data, message in cases:
        path.write_bytes(contents)
        before = values(own)
        with pytest.raises(ValueError, match=message):
            train(own, data, checkpoint=path)
        assert_close(values(own), before)
        assert path.read_bytes() == contents and all(slot.is_placeholder for slot in own.find())


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_read_only_memmap_equals_memory(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_KEPT_BYTES", 0)
    it = Specimen("gmm-full", "cpu")
    np.save(tmp_path / "x.npy", x := it.x.numpy().astype(dtype))
    mapped, start = np.load(tmp_path / "x.npy", "r"), it.nearby().float()
    assert_close(textbook(start, mapped), textbook(start, x))
    assert dtype is np.float16 or start.read(mapped, "auto")[0].x.data_ptr() == mapped.ctypes.data


def test_a_batch_that_goes_bad_leaves_the_last_whole_iteration():
    it, seen = Specimen("gmm-full", "cpu"), []

    class Spoiling:
        def __iter__(self):
            yield from (it.x[:300], it.x[300:] * (torch.nan if len(seen) == 3 else 1))

    model = it.nearby()
    with pytest.raises(ValueError, match="in batch 1 at its row 0"):
        te.em(model, Spoiling(), callback=lambda progress: seen.append(values(progress.model)))
    assert_close(values(model), seen[-1], atol=0, rtol=0)


def student(df=2.0, loc=None, prior=None):
    return te.StudentT(df=df, loc=loc).freeze("df").set_prior("loc", prior)


def by_adam(model, x, **options):
    return te.mle(model, x, adam, **options)


def by_epochs(model, x, max_iter, tol, **options):
    return te.GEMTrainer(model, n_rows=len(x)).fit(x, epochs=max_iter, batch_size=50, **options)


@pytest.mark.parametrize("train", [te.mle, by_adam, by_epochs])
def test_a_checkpoint_resumes_only_its_own_fit(train, tmp_path):
    x, weights = torch.randn(200), torch.rand(200) + 0.5
    options = {"checkpoint": tmp_path / "fit.pt", "max_iter": 3, "tol": 0, "seed": 1}
    history = train(first := student(), x, sample_weight=weights, **options).history
    others = [
        (student(), x.where(torch.arange(200) != 77, 0.5), {}, "data"),
        (student(), x, {"sample_weight": weights.flip(0)}, "data"),
        (student(), x, {"seed": 2}, "seed"),
        (student(df=30.0), x, {}, "value of df"),
        (student(loc=1.0), x, {}, "value of loc"),
        (student().assign("loc", [1.0]), x, {}, "value of loc"),
        (student().unfreeze(), x, {}, "frozen"),
        (student(prior=lambda loc: -loc.square().sum() - 1), x, {}, "priors"),
    ]
    for model, data, changes, cause in others:
        before = values(model)
        with pytest.raises(ValueError, match=f"another fit.*{cause}"):
            train(model, data, **{"sample_weight": weights, **options, **changes})
        assert_close(values(model), before)
    loaded, order = student(), torch.randperm(200)
    loaded.load_state_dict(first.state_dict())
    for model in (student(), first, loaded):
        fit = train(model, x[order], sample_weight=weights[order], **options)
        assert torch.equal(fit.history, history)


def test_a_new_process_draws_other_weights_but_not_other_frozen_ones(tmp_path):
    def fit(seed, data):
        torch.manual_seed(seed)
        encoder = torch.nn.Linear(X.shape[1], 2).requires_grad_(False)
        model = te.Normal(mean=torch.nn.Sequential(torch.nn.Linear(2, 1)))
        torch.nn.init.normal_(
            model.mean[0].weight, generator=torch.Generator().manual_seed(next(draws))
        )
        trainer = te.GEMTrainer(model, encoder=encoder, encodes="given")
        return trainer.fit(data, epochs=2, checkpoint=tmp_path / "fit.pt", fields=("x", "given"))

    def loader(y):
        return DataLoader(torch.utils.data.TensorDataset(y, X), 100, shuffle=True)

    draws = iter(range(9))
    assert torch.equal(fit(0, loader(X[:, 0])).history, fit(0, loader(X[:, 0])).history)
    with pytest.raises(ValueError, match=r"value of encoder\.weight"):
        fit(1, loader(X[:, 0]))
    with pytest.raises(ValueError, match="data has changed"):
        fit(0, loader(X[:, 1]))


@pytest.mark.parametrize("version", [1, 2])
def test_numpy_numbers_do_not_spoil_a_checkpoint(version, tmp_path):
    path, tol = tmp_path / "fit.pt", np.float64(1e-3)
    if version == 1:
        saved = torch.load(SAVED / "checkpoint-1-em.pt")
        saved["state"]["stopping"]["tol"] = tol
        torch.save(saved, path)
        x = torch.load(SAVED / "online-0.2.0.pt")["x"].double()
        assert te.em(te.GaussianMixture(3, 2), x, tol=tol, checkpoint=path).converged
    else:
        for _ in range(2):
            trainer = te.GEMTrainer(
                te.Normal(), lambda p: torch.optim.SGD(p, np.float32(0.5)), gradient="mean"
            )
            assert trainer.fit(X[:, 0], tol=tol, seed=np.int64(1), checkpoint=path).converged
    assert torch.load(path, weights_only=True)["torchem_checkpoint"] == 2


def test_the_keys_of_format_2(tmp_path):
    """Changing one of these needs a new format and a migration."""
    te.mle(te.Normal(), X[:, 0], validation=X[:9, 0], checkpoint=tmp_path / "fit.pt")
    saved = torch.load(tmp_path / "fit.pt")
    assert saved["identity"]["method"] == "natural gradient"
    assert {name: " ".join(state) for name, state in saved["state"].items()} == {
        "watch": "held_out best",
        "stopping": "tol history may_fall settled fell stalled restarted_at restarted_from",
        "ascent": "point m_step slope hidden step_length rejections accepted gain memory oldest "
        "scale",
    }
    (trainer := autoencoder()[0]).step(X)
    state = trainer.state_dict()
    parts = {
        name: {key.partition(".")[0].partition("_")[0] for key in state[name]} for name in state
    }
    assert parts == {
        "network": {"model", "encoder", "whitening", "borrowed"},
        "online": {"model", "recent", "skipped", "steps", "running"},
        "stepper": {"kind", "optimizer", "scheduler", "length"},
    }


@pytest.mark.parametrize("train", [te.em, te.mle])
def test_a_loader_must_give_the_same_rows_on_each_pass(train):
    x = torch.randn(300, 3).double()
    drawn = torch.utils.data.RandomSampler(x, replacement=True)
    for loader in (DataLoader(x, 37, True, drop_last=True), DataLoader(x, 50, sampler=drawn)):
        with pytest.raises(ValueError, match=r"other rows.*drop_last"):
            train(model := te.GaussianMixture(2, 3), loader)
        assert all(slot.is_placeholder for slot in model.find())
        assert te.GEMTrainer(model).fit(loader, epochs=2).n_iter == 2
    for loader in (DataLoader(x, 37, drop_last=True), DataLoader(x, 50, True, drop_last=True)):
        assert train(te.GaussianMixture(2, 3), loader).converged


def test_a_distributed_sampler_is_told_each_epoch_across_a_resume(tmp_path):
    class Sampler(torch.utils.data.DistributedSampler):
        def set_epoch(self, epoch):
            told.append(epoch)
            super().set_epoch(epoch)

    told = []
    for epochs in (2, 4):
        loader = DataLoader(X[:, :2], 100, sampler=Sampler(X, 1, 0))
        te.GEMTrainer(te.Normal(n_features=2)).fit(loader, epochs=epochs, checkpoint=tmp_path / "a")
    assert told == [0, 1, 2, 3]
