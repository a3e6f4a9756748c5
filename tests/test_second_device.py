"""Whole fits on a stand-in for a GPU: host numbers under another device's name.

Unlike fake tensors it has values, so the start, the search and the loop run too. As on CUDA,
mixing it with host tensors raises.
"""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from zoo import TRAINERS, Specimen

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


class SecondDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        there = any(isinstance(tensor, Elsewhere) for tensor in tensors)
        may_mix = function is aten.copy_.default or (
            function is aten.index.Tensor and not args[0].is_cpu
        )
        assert may_mix or not there or not any(t.is_cpu and t.ndim for t in tensors), function
        if kwargs.get("device") is not None:
            there, kwargs["device"] = kwargs["device"] == OTHER, torch.device("cpu")
        hosts, kwargs = tree_map_only(Elsewhere, lambda tensor: tensor.host, (args, kwargs))
        result = function(*hosts, **kwargs)
        if args and torch.is_tensor(result) and result is hosts[0]:
            return args[0]
        return tree_map_only(torch.Tensor, Elsewhere, result) if there else result


FRESH = {
    "gmm-full": lambda **place: te.GaussianMixture(3, 2, **place),
    "gmm-tied_spherical": lambda **place: te.GaussianMixture(3, 2, "tied_spherical", **place),
    "bernoulli-mixture": lambda **place: te.Mixture(te.Bernoulli(n_features=6, **place), 2),
    "categorical-mixture": lambda **place: te.Mixture(
        te.Categorical(n_categories=3, n_features=4, **place), 2
    ),
    "poisson-mixture": lambda **place: te.Mixture(te.Poisson(n_features=2, **place), 2),
}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("name", FRESH)
def test_default_fits_stay_on_the_device(name, trainer, monkeypatch):
    for hook in ("__enter__", "__exit__"):  # wrapper tensors do not support inference mode
        monkeypatch.setattr(torch.inference_mode, hook, lambda *_: None)
    x = Specimen(name, "cpu").truth.sample(4500 if trainer == "em" else 300, seed=0)
    expected = TRAINERS[trainer](FRESH[name](), x, seed=0).log_likelihood
    with SecondDevice():
        model = FRESH[name](device=OTHER, dtype=torch.float64)
        fit = TRAINERS[trainer](model, x.to(OTHER) if trainer == "em" else x, seed=0)
        te.GEMTrainer(model, gradient="weights").step(x[:50])
        results = model(x), model.posterior(x), model.predict(x), model.sample(3), model.weights
        assert all(isinstance(result, Elsewhere) for result in results)
    assert fit.converged
    assert_close(fit.log_likelihood, expected, atol=1e-3, rtol=0)
