"""A model inside the rest of the PyTorch ecosystem."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from zoo import ZOO, Specimen

import torchem as te


class Net(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.layer, self.model = nn.Linear(3, 3 if model.conditional else 2), model

    def forward(self, x):
        if self.model.conditional:
            return self.model(x[..., :2], given=self.layer(x))
        return self.model(self.layer(x).sigmoid())


MODELS = {
    "full": lambda: te.GaussianMixture(4, 2),
    "diag": lambda: te.GaussianMixture(4, 2, "diag"),
    "table": lambda: te.Mixture(te.Product([te.Gamma(), te.StudentT()]), 3),
    "head": lambda: te.MixtureHead(3, te.Normal(n_features=2, covariance_type="diag"), 4),
    "hmm": lambda: te.HMM(te.Normal(n_features=2), 3),
}
INDEPENDENT = [name for name in MODELS if name != "hmm"]


def with_gradients(net, x, forward=None):
    scores = (net if forward is None else forward)(x)
    return scores, torch.autograd.grad(scores.mean(), list(net.parameters()))


@pytest.mark.parametrize("name", MODELS)
def test_compiles_as_one_graph(name):
    net, x = Net(MODELS[name]()), torch.randn(4, 50, 3)
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(net, x, compiled), with_gradients(net, x))


def test_compiled_graphs_keep_the_kernel():
    net, x, graphs = Net(MODELS["full"]()), torch.randn(20_000, 3), []
    torch.compile(net, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(
        x
    )
    assert "torchem.log_sum" in graphs[0]
    assert_close(
        with_gradients(net, x, torch.compile(net, fullgraph=True, backend="aot_eager")),
        with_gradients(net, x),
    )


@pytest.mark.skipif(torch.__version__ < "2.7", reason="a module cannot tell that it is exported")
@pytest.mark.parametrize("name", INDEPENDENT)
def test_exports_with_any_number_of_rows(name):
    net, x = Net(MODELS[name]()), torch.randn(30_000, 3)
    program = torch.export.export(net, (x[:9],), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert_close(program.module()(x), net(x))
    assert "ops.torchem" not in program.graph_module.code


@pytest.mark.parametrize("name", MODELS)
def test_function_transforms_and_double_backward(name):
    net, x = Net(MODELS[name]()).double(), torch.randn(3, 4, 3, dtype=torch.float64)
    parameters = dict(net.named_parameters())

    def total(parameters, x):
        return torch.func.functional_call(net, parameters, x).sum()

    each = torch.func.vmap(torch.func.grad(total), (None, 0))(parameters, x)
    assert_close(
        [g[1] for g in each.values()],
        list(torch.autograd.grad(net(x[1]).sum(), list(parameters.values()))),
    )
    hessian = torch.func.hessian(total, 1)(parameters, x[0])
    assert_close(hessian, torch.autograd.functional.hessian(lambda x: net(x).sum(), x[0]))


@pytest.mark.parametrize("name", MODELS)
def test_autocast_and_inference_mode(name):
    net, x = Net(MODELS[name]()), torch.randn(4, 50, 3)
    expected = net(x)
    with torch.autocast("cpu", torch.bfloat16):
        scores, gradients = with_gradients(net, x)
    assert scores.dtype == torch.float32 and all(part.isfinite().all() for part in gradients)
    assert_close(scores, expected, atol=0.1, rtol=0.05)
    with torch.inference_mode():
        assert_close(net(x), expected)
        if not net.model.conditional:
            te.OnlineEM(net.model).step(net.layer(x).sigmoid())
    net(x).sum().backward()


@pytest.mark.parametrize("name", ZOO)
def test_safetensors_moving_and_repr(name, tmp_path):
    it = Specimen(name, "cpu")
    online, other = te.OnlineEM(it.nearby()), te.OnlineEM(copy.deepcopy(it.truth))
    online.step(it.x, **it.given)
    save_file(online.state_dict(), tmp_path / "file")
    other.load_state_dict(load_file(tmp_path / "file"))
    assert torch.equal(other.step(it.x, **it.given), online.step(it.x, **it.given))
    assert online.to(torch.float32)(it.x, **it.given).dtype == torch.float32
    assert "n_features" in repr(online) and "object at" not in repr(online)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_trains_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.shift, self.online = (
                nn.Parameter(torch.zeros(2)),
                te.OnlineEM(te.GaussianMixture(2, 2)),
            )

        def training_step(self, x):
            loss = -self.online(x + self.shift).mean()
            self.online.step(x + self.shift)  # between the forward and the backward pass
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD([self.shift], 1e-3)

    x, module = torch.randn(512, 2) + 8 * (torch.arange(512)[:, None] % 2), Module()
    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        logger=False,
        default_root_dir=tmp_path,
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(x, 64))
    loaded = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert loaded.online.n_steps == 16 and module.online(x).mean() > -3.7
    assert torch.equal(loaded.online.step(x), module.online.step(x))
