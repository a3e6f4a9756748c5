"""What is particular to the Triton kernels. Without a GPU they run in Triton's interpreter."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_faults import Y, Z, assert_right
from test_kernels import TRITON_DEVICE, close, specimen

import torchem as te

gpu = pytest.importorskip("torchem.kernels.gpu")
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("distance", [0.5, 100])
def test_more_components_than_a_tile_take_two_passes(distance):
    oracle, x = specimen(150, 5, 133, distance, "diag")
    expected = oracle.e_step(x.double(), backend="torch")
    found = oracle.to(TRITON_DEVICE).e_step(x, backend="triton")
    assert found.sums[0].sum().item() == pytest.approx(150, 1e-5)
    close(found.log_likelihood, expected.log_likelihood, torch.float32)
    close(
        found.sums[1].second,
        expected.sums[1].about(found.sums[1].origin.cpu()).second,
        torch.float32,
    )


def test_stored_scores_come_in_chunks(monkeypatch):
    monkeypatch.setattr(gpu, "_STORED_SCORES", 1)
    oracle, x = specimen(2100, 2, 2, 2, "full")
    expected = oracle.e_step(x.double(), backend="torch").sums[1]
    found = oracle.to(TRITON_DEVICE).e_step(x, backend="triton").sums[1]
    close(found.second, expected.second, torch.float32)


@pytest.mark.parametrize("kind", ["full", "diag"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rows_past_two_to_the_31(kind, dtype):
    model, x = specimen(3, 4, 2, 1, kind)
    # Only the three rows are touched, so the host never backs the rest.
    spaced = torch.empty_strided((3, 4), (2**30 + 8, 1), dtype=dtype, device=TRITON_DEVICE).copy_(x)
    expected = model.e_step(x.to(dtype).double(), backend="torch")
    model.to(TRITON_DEVICE)
    total, moments = gpu.statistics(spaced, model.components.gaussians(model.log_weights()), None)
    close(total, expected.log_likelihood, torch.float32)
    close(moments.second, expected.sums[1].second, torch.float32)


HARD = Z + 1e4 * Y[:, None], Z + 8 * Y[:, None] + 1e6, 1e-15 * (Z + 8 * Y[:, None])


@pytest.mark.parametrize(
    ("kind", "x"), [*itertools.product(["full", "diag"], HARD), ("tied_spherical", HARD[0])]
)
def test_whole_fits_on_hard_data(kind, x):
    x, model = x.astype("float32"), te.GaussianMixture(2, 3, kind, device=TRITON_DEVICE)
    te.em(model, x, accelerate=False, max_iter=2, tol=0, backend="triton")
    assert_right(model.cpu(), x, kind)


def test_a_nearly_singular_covariance_stays_accurate():
    x = torch.tensor(Z + 1e4 * Y[:, None]).float()
    model = te.Normal(n_features=3, device=TRITON_DEVICE)
    te.em(model, x, accelerate=False, max_iter=3, tol=0, backend="triton")
    expected = torch.linalg.eigvalsh(x.double().T.cov(correction=0))
    found = torch.linalg.eigvalsh(model.double().covariance.detach().cpu())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_deterministic(backend, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    x = specimen(200, 3, 3, 3, "diag")[1].to(TRITON_DEVICE)
    torch.use_deterministic_algorithms(True)
    try:
        fits = [
            te.em(
                te.GaussianMixture(3, 3), x, seed=0, restarts=1, max_iter=2, tol=0, backend=backend
            )
            for _ in range(2)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(fits[0].history, fits[1].history)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile for the real device")
def test_compiles_within_shared_memory():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, str(Path(__file__).with_name("compile_triton.py")), "90"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
