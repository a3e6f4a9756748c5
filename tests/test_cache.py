"""A Numba cache that is damaged, unwritable or disabled stops no call and changes no result."""

import importlib
import os
import pkgutil
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchem as te
from torchem.kernels import cpu
from torchem.kernels.cpu import cache

X = np.array([1.5, 2.0, 4.0])


def first(x):
    return 2 * x[0] + x[1]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def loaded(*arrays):
    """Call a kernel as a new process would. Returns how many signatures came from the disk."""
    kernel = cache.entry()(first)
    assert [kernel(x) for x in arrays] == [first(x) for x in arrays]
    return kernel.stats.cache_hits.total()


DAMAGES = {
    "empty": lambda whole: b"",
    "truncated": lambda whole: whole[: len(whole) // 2],
    "zeroed": lambda whole: whole[:80] + bytes(len(whole) - 100) + whole[-20:],
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_written_again(folder, suffix, damage):
    assert [loaded(X), loaded(X)] == [0, 1]
    (path,) = folder.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [loaded(X), loaded(X)] == [0, 1]


def test_machine_code_with_one_wrong_bit_is_not_run(folder):
    loaded(X)
    (path,) = folder.rglob("*.nbc")
    whole = bytearray(path.read_bytes())
    whole[len(whole) // 8] ^= 1
    path.write_bytes(whole)
    assert [loaded(X), loaded(X)] == [0, 1]


def test_another_signatures_code_is_not_run(folder):
    loaded(X, X.astype(np.int64))
    shutil.copy(*sorted(folder.rglob("*.nbc")))
    assert loaded(X.astype(np.int64), X) == 1


def test_an_edit_to_a_called_file_is_compiled(folder, monkeypatch):
    loaded(X)
    monkeypatch.setattr(cache, "_DIGEST", cache._DIGEST + 1)
    assert [loaded(X), loaded(X)] == [0, 1]


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
@pytest.mark.parametrize("indices", [0, 1])
def test_a_full_disk(folder, indices):
    import resource

    loaded(X)
    room = indices * next(folder.rglob("*.nbi")).stat().st_size
    shutil.rmtree(folder)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        hits = [loaded(X), loaded(X)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [path.suffix for path in folder.rglob("*.nb*")] == [".nbi"] * indices
    assert [*hits, loaded(X), loaded(X)] == [0, 0, 0, 1]


def test_a_folder_that_stops_being_one(folder):
    kernel = cache.entry()(first)
    shutil.rmtree(folder)
    folder.touch()
    assert kernel(X) == 5


def test_no_writable_folder(folder, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("Read-only file system")

    monkeypatch.setattr(os, "makedirs", refuse)
    assert [loaded(X), loaded(X)] == [0, 0]


def test_every_kernel_has_this_cache():
    names = [one.name for one in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}.")]
    modules = map(importlib.import_module, [*names, "torchem.kernels.chains.passes"])
    kernels = {
        value
        for module in modules
        for value in vars(module).values()
        if numba.extending.is_jitted(value) and not value.targetoptions.get("no_cpython_wrapper")
    }
    assert len(kernels) > 10 and all(type(one._cache) is cache._Cache for one in kernels)


@torch.no_grad()
def large_calls():
    """Results of calls that between them take every kernel, and moments of their samples."""
    torch.manual_seed(0)
    x, wide, counts = torch.randn(40_000, 4), torch.randn(40_000, 32), torch.rand(300_000) * 9 // 1
    gmm = te.GaussianMixture(means=2 * torch.eye(4), covariances=1.0)
    hmm = te.HMM(te.Normal(mean=[[-1.0], [1.0]], covariance=1.0))
    head = te.MixtureHead(32, te.Normal(n_features=4, covariance_type="diag"), 3)
    regression = te.Poisson(log_rate=nn.Linear(32, 1))
    mixed = te.Mixture([te.Normal(mean=[0.0]), te.Laplace(loc=[4.0]), te.Poisson(rate=[2.0])])
    parts = [te.Poisson(rate=[[2.0], [5.0]]), te.Normal(mean=[[1.0], [6.0]], covariance=4.0)]
    table = te.Mixture(te.Product(parts))
    varied = te.Gamma(log_concentration=nn.Linear(4, 1))
    results = {
        "scores": gmm(x, backend="numba"),
        "compiled": torch.compile(gmm, backend="eager", fullgraph=True)(x),
        "fit": te.em(gmm, x, accelerate=False, max_iter=2, tol=0).history,
        "table": table(torch.stack([counts, counts], 1)),
        "list": mixed.posterior(counts),
        "states": hmm.posterior(x[:300, 0]),
        "path": hmm.viterbi(x[:300, 0]),
        "head": head(x, given=wide),
        "decoder": te.Bernoulli(logits=nn.Sequential(nn.Linear(4, 32)))(wide > 0, given=x),
        "regression": te.mle(regression, counts[:40_000], given=wide).log_likelihood,
        "counts": te.Poisson(rate=3.0)(counts),
        "log-gamma": varied(wide[:, 0].exp(), given=x),
    }
    samples = gmm.sample(100_000), te.Categorical(probs=[0.2, 0.3, 0.5]).sample(100_000).float()
    return results, [(sample.mean(0), sample.std(0)) for sample in samples]


def test_numba_disable_jit_takes_the_torch_path(tmp_path):
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, __file__, tmp_path / "results"], env=environment, check=True)
    found, expected = torch.load(tmp_path / "results"), large_calls()
    assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
    assert_close(found[1], expected[1], rtol=0, atol=0.03)


if __name__ == "__main__":
    torch.save(large_calls(), sys.argv[1])
