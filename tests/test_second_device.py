"""Whole fits on a stand-in for a GPU: host numbers under another device's name.

Unlike fake tensors it has values, so the start, the search and the loop run too. As on CUDA,
mixing it with host tensors raises.
"""

import copy

import pytest
import torch
from test_hmm import Chained
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import TRAINERS, ZOO, Specimen

import torchem as te

OTHER = torch.device("meta")
aten = torch.ops.aten


class Elsewhere(torch.Tensor):
    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        return cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=OTHER, **layout)

    def __init__(self, host):
        self.host = host

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return (
            torch.nn.Parameter(copy, self.requires_grad)
            if isinstance(self, torch.nn.Parameter)
            else copy
        )

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("the mode handles every operation")


def mapped(kind, function, tree):
    """torch's own pytrees would take half of these tests' time."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) is dict:
        return {name: mapped(kind, function, part) for name, part in tree.items()}
    nested = isinstance(tree, list | tuple) and not isinstance(tree, torch.Size)
    return type(tree)([mapped(kind, function, part) for part in tree]) if nested else tree


class SecondDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, tensors = dict(kwargs or {}), []
        mapped(torch.Tensor, tensors.append, (args, kwargs))
        there = any(isinstance(tensor, Elsewhere) for tensor in tensors)
        may_mix = function is aten.copy_.default or (
            function is aten.index.Tensor and not args[0].is_cpu
        )
        assert may_mix or not there or not any(t.is_cpu and t.ndim for t in tensors), function
        if kwargs.get("device") is not None:
            there, kwargs["device"] = kwargs["device"] == OTHER, torch.device("cpu")
        hosts, kwargs = mapped(Elsewhere, lambda tensor: tensor.host, (args, kwargs))
        result = function(*hosts, **kwargs)
        if args and torch.is_tensor(result) and result is hosts[0]:
            return args[0]
        return mapped(torch.Tensor, Elsewhere, result) if there else result


class Rephrased(TorchFunctionMode):
    """Literals are filled outside the dispatcher, and a vector's product reshapes in place."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.new_tensor:
            kwargs |= {"dtype": args[0].dtype, "device": args[0].device}
            function, args = torch.tensor, args[1:]
        if function is torch.tensor and kwargs.get("device") == OTHER:
            return torch.tensor(*args, **{**kwargs, "device": "cpu"}).to(OTHER)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            lists = (torch.tensor(i).long() if isinstance(i, list) else i for i in args[1])
            args = args[0], tuple(lists)
        if function.__name__ in ("matmul", "__matmul__") and args[0].ndim == 1:
            return (args[0][None] @ args[1]).squeeze(-min(args[1].ndim, 2))
        return function(*args, **kwargs)


CASES = [
    *(("gmm-full", trainer) for trainer in TRAINERS),
    *((name, None) for name in ZOO if not name.startswith(("gmm", "normal", "from-torch"))),
]


@pytest.mark.parametrize(("name", "trainer"), CASES)
def test_default_fits_stay_on_the_device(name, trainer, monkeypatch):
    for hook in ("__enter__", "__exit__"):  # wrapper tensors do not support inference mode
        monkeypatch.setattr(torch.inference_mode, hook, lambda *_: None)
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    it = Specimen(name, "cpu")
    train, (x, given) = TRAINERS.get(trainer, it.train), it.draw(4500 if trainer == "em" else 300)
    options = {
        "seed": 0,
        "progress": False,
        "restarts": {"em": None, None: 1}.get(trainer, 2),
        **given,
    }
    options |= {} if trainer else {"max_iter": 2, "tol": 0}  # later iterations add no new paths
    model = it.fresh()
    expected = train(copy.deepcopy(model), x, **options).log_likelihood
    with SecondDevice(), Rephrased():
        model.to(OTHER)
        fit = train(model, x.to(OTHER) if trainer == "em" else x, **options)
        te.GEMTrainer(model).step(x, **given)
        results = [model(x, **given), model.sample(3, **given)]
        if isinstance(model, te.Mixture):
            results += [model.posterior(x, **given), model.predict(x, **given)]
        assert all(isinstance(result, Elsewhere) for result in results)
    assert fit.converged or not trainer
    assert_close(fit.log_likelihood, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["gmm-diag", "regressions"])
def test_an_hmm_stays_on_the_device(name, monkeypatch):
    for hook in ("__enter__", "__exit__"):
        monkeypatch.setattr(torch.inference_mode, hook, lambda *_: None)
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    it = Chained(name)
    options = {"seed": 0, "restarts": 1, "max_iter": 2, "tol": 0, "progress": False, **it.aligned}
    expected, model = te.mle(it.fresh(), it.x, **options).history, it.fresh()
    with SecondDevice(), Rephrased():
        found = te.mle(model.to(OTHER), it.x, **options).history
        calls = model, model.posterior, model.filter, model.viterbi, model.sample_states
        results = [call(it.x, **it.aligned) for call in calls]
        results.append(model.sample((12, 80), given=it.aligned["given"]))
        assert all(isinstance(result, Elsewhere) for result in results)
    assert_close(found[0], expected[0], rtol=0.05, atol=0)
    assert found[-1] > found[0]
