import os
from pathlib import Path

import pytest
import torch

CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on CUDA where there is one")
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *([pytest.param("cuda", marks=pytest.mark.gpu)] if CUDA else [])])
def device(request):
    return request.param


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def reference():
    """Reads a classic data set, which is not distributed with the project."""
    folder = os.environ.get("TORCHEM_REFERENCE_DATA")
    if not folder:
        pytest.skip("TORCHEM_REFERENCE_DATA is not set")
    pd = pytest.importorskip("pandas")
    return lambda name: pd.read_csv(Path(folder) / f"{name}.csv").select_dtypes("number")
