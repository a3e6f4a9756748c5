"""CUDA placement and host reads, on fake tensors, and graph replay."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from zoo import ZOO, Specimen, has_m_step

import torchem as te
from torchem.data import Data, Rows
from torchem.fitting import loop
from torchem.fitting.graphs import GraphedProblem
from torchem.fitting.methods import accelerated_em, plain_em
from torchem.fitting.problem import Problem
from torchem.kernels import chunks

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class WithoutDeviceGuard(TorchFunctionMode):
    """Without a GPU there is no CUDA device guard, which these few methods take up front."""

    GUARDED = ("__getitem__", "__setitem__", "__invert__", "contiguous", "copy_")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, FakeTensor)]
        if function.__name__ not in self.GUARDED or not any(t.is_cuda for t in tensors):
            return function(*args, **(kwargs or {}))
        assert all(t.is_cuda for t in tensors)
        device = tensors[0].device
        for tensor in tensors:
            tensor.fake_device = torch.device("cpu")
        result = function(*args, **(kwargs or {}))
        for tensor in tensors if result is None else (*tensors, result):
            tensor.fake_device = device
        return result


def device_guard():
    return contextlib.nullcontext() if torch.cuda.is_available() else WithoutDeviceGuard()


def on_fake_cuda(model, mode):
    """Any host read, and any mix of devices, now raises."""
    for slot in model.find():
        with mode:
            slot.raw = torch.nn.Parameter(torch.empty(slot.raw.shape, device="cuda"))
            if slot.edge is not None:
                slot.edge = torch.zeros(slot.edge.shape, dtype=torch.int8, device="cuda")
        slot.settle()
    return model


LARGE = {
    "many-diag": lambda: te.GaussianMixture(300, 8, "diag"),
    "many-full": lambda: te.GaussianMixture(300, 8),
}


# The others index rows by their values, or copy small tables that a CPU build cannot fake.
NEVER_READ = [
    name
    for name, kind in ZOO.items()
    if has_m_step(model := kind.fresh())
    and not (model.conditional or kind.observe or name.endswith("nomial") or "mises" in name)
]


@pytest.mark.parametrize("name", [*NEVER_READ, *LARGE])
def test_iterations_never_read_from_the_device(name, monkeypatch):
    monkeypatch.setattr(chunks, "_budget", lambda device: 1 << 18)
    mode = FakeTensorMode()
    model = on_fake_cuda(LARGE[name]() if name in LARGE else ZOO[name][1](), mode)
    with mode, device_guard(), torch.no_grad():
        x, weight = (
            torch.empty(2000, model.n_features, device="cuda"),
            torch.empty(2000, device="cuda"),
        )
        statistics = model.e_step(x, sample_weight=weight) + 0.5 * model.e_step(x.half())
        model.m_step(statistics)
        problem = Problem(model, Data([Rows(x)], 2000.0, 2000, statistics.spread()))
        steps = [
            *itertools.islice(plain_em(problem), 2),
            *itertools.islice(accelerated_em(problem), 3),
        ]
        results = [model(x), statistics.log_likelihood, *(step.objective for step in steps)]
        assert all(result.device.type == "cuda" for result in results)


def test_a_small_problem_reads_once_in_eight_iterations(monkeypatch):
    it, reads = Specimen("gmm-full", "cpu"), []
    expected = te.em(copy.deepcopy(it.truth), it.x, max_iter=20, tol=0).history
    monkeypatch.setattr(loop, "_waits", lambda problem: True)
    monkeypatch.setattr(
        loop, "_read", lambda steps: reads.append(len(steps)) or loop._transfer(steps)
    )
    assert_close(te.em(it.truth, it.x, max_iter=20, tol=0).history, expected, atol=0, rtol=0)
    assert reads == [1, 8, 8, 4]


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays the same operations on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs))):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("method", [plain_em, accelerated_em])
def test_replay_needs_no_python(method):
    it = Specimen("gmm-full", "cpu")
    start, data = it.nearby(), Data([Rows(it.x)], 600.0, 600, it.x.std(0))
    eager = method(Problem(copy.deepcopy(start), data))
    replayed = method(GraphedProblem(Problem(start, data)))
    with mock.patch.multiple(
        torch.cuda, CUDAGraph=RecordedGraph, Stream=str, graph=lambda graph, **_: graph
    ):
        found = [step.objective for step in itertools.islice(replayed, 6)]
    assert_close(found, [step.objective for step in itertools.islice(eager, 6)])


def test_running_out_of_memory_says_what_to_change():
    model = te.GaussianMixture(2, 1)
    with (
        mock.patch.object(te.Mixture, "expect", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError, match="Leave the data on the host"),
    ):
        te.em(model, torch.randn(50))
    assert all(slot.is_placeholder for slot in model.find())


@needs_cuda
@pytest.mark.gpu
@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("name", ["gmm-full", "gmm-diag", "bernoulli-mixture"])
def test_cuda_graphs_equal_eager_steps(name, accelerate):
    it = Specimen(name, "cuda")
    start = it.nearby()
    eager, graphed = (
        te.em(
            copy.deepcopy(start), it.x, accelerate=accelerate, max_iter=9, tol=0, cuda_graph=graph
        ).history
        for graph in (False, True)
    )
    assert_close(graphed, eager)


@needs_cuda
@pytest.mark.gpu
def test_a_cuda_model_streams_host_data_and_a_fresh_one_follows_its_data():
    x = Specimen("gmm-full", "cpu").x
    pinned, fresh = te.GaussianMixture(3, 2, device="cuda"), te.GaussianMixture(3, 2)
    assert_close(
        te.em(pinned, x).log_likelihood, te.em(fresh, x.cuda()).log_likelihood, atol=0.01, rtol=0
    )
    assert pinned.device.type == fresh.device.type == "cuda"
