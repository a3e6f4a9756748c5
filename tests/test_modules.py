"""A module in place of a value is called as it is, whatever a user has done to it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import torchem as te

G, Y = torch.randn(2, 300, 4, generator=torch.Generator().manual_seed(0))
Y = Y[:, :2] + G[:, :2]


def head():
    return te.MixtureHead(4, te.Normal(n_features=2, covariance_type="diag"), 3)


def layers(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


BUILDS = {
    "lone": lambda: te.Normal(mean=nn.Linear(4, 2)),
    "experts": lambda: te.Mixture(te.Normal(mean=nn.Linear(4, 2)), 2, logits=nn.Linear(4, 2)),
    "head": head,
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
@pytest.mark.filterwarnings("ignore::torchem.FitWarning")
def test_reparametrized_layers_score_and_train(change, build):
    model, plain = build(), build()
    for layer in layers(model):
        change(layer)
    scores = model.eval()(Y, given=G)
    plain.load_state_dict(model.state_dict(), strict=False)
    for layer, changed in zip(layers(plain), layers(model)):
        layer.weight.detach().copy_(changed.weight.detach())
    assert_close(scores, plain(Y, given=G), rtol=1e-4, atol=1e-4)
    scores.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    fit = te.mle(model, Y, given=G, max_iter=15, tol=0)
    assert fit.log_likelihood > scores.sum() + 20
    assert_close(model(Y, given=G).sum().item(), fit.log_likelihood.item(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_hooks_are_called_for_as_long_as_they_are_there(build):
    model = build()
    before, doubled = model(Y, given=G), model(Y, given=2 * G)
    hooks = [one.register_forward_pre_hook(lambda _, x: 2 * x[0]) for one in layers(model)]
    assert_close(model(Y, given=G), doubled)
    for hook in hooks:
        hook.remove()
    assert torch.equal(model(Y, given=G), before)


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_lora_adapters_act_and_train(build):
    peft = pytest.importorskip("peft")
    model = build()
    merged, config = copy.deepcopy(model), peft.LoraConfig(r=2, target_modules=["module"])
    peft.inject_adapter_in_model(config, model)
    fit = te.mle(model, Y, given=G, max_iter=10, tol=0)
    assert fit.history[-1] > fit.history[0] + 10
    adapted = (module for module in model.modules() if isinstance(module, peft.tuners.lora.Linear))
    for layer, adapter in zip(layers(merged), adapted, strict=True):
        layer.weight.detach().add_(adapter.get_delta_weight("default").detach())
    assert_close(model(Y, given=G), merged(Y, given=G), rtol=1e-4, atol=1e-4)


def test_a_repeated_network_cannot_be_reparametrized_silently():
    model = te.Mixture(te.Normal(mean=nn.Sequential(nn.Linear(4, 2))), 2)
    parametrizations.weight_norm(layers(model)[0])
    with pytest.raises(ValueError, match="before you build the mixture"):
        model(Y, given=G)


def test_one_logit_never_stands_for_all():
    class Opaque(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def forward(self, given):
            return self.layer(given)

    for module in (nn.Linear(4, 1), Opaque()):
        for build in (
            lambda m: te.Mixture(te.Poisson(), 2, logits=m),
            lambda m: te.Categorical(n_categories=2, logits=m),
            lambda m: te.HMM(te.Poisson(), 2, transition_logits=m),
        ):
            with pytest.raises(ValueError, match="for each of the 2 choices"):
                build(module)(torch.zeros(300), given=G)


def test_a_wrapped_softmax_has_as_many_parameters_as_a_bare_one():
    assert te.Categorical(logits=nn.Sequential(nn.Linear(4, 3))).n_parameters == 10


@pytest.mark.parametrize("n", [5, 50_000])
def test_an_impossible_row_has_no_posterior(n):
    model, x = te.Mixture(te.Poisson(rate=[[0.0, 1.0], [0.0, 5.0]])), torch.zeros(n, 2)
    x[3, 0] = 1
    with pytest.raises(ValueError, match="Row 3 has probability 0"):
        model.posterior(x)
    traced = torch.vmap(model.posterior)(x[:5, None])[:, 0]
    assert traced.isnan().all(1).tolist() == [False, False, False, True, False]
