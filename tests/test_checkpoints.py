"""Fits that are cut off, and streams."""

import signal
import subprocess
import sys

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
        (whole, te.em, model, x + 1, "data or the priors"),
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
