"""`GEMTrainer` with encoders, losses, epochs, schedulers and held-out data."""

import copy

import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchem as te

approx = pytest.approx
GENERATOR = torch.Generator().manual_seed(0)
Y = torch.arange(600) % 3
Z = torch.randn(600, 2, generator=GENERATOR) + 6 * torch.eye(3)[Y, :2]
X = Z @ torch.randn(2, 8, generator=GENERATOR) + 0.1 * torch.randn(600, 8, generator=GENERATOR)


class Unbend(nn.Module):
    """A flow that can undo `sinh(Z / 3)`."""

    def __init__(self):
        super().__init__()
        self.log_gain = nn.Parameter(torch.full((2,), -3.0))

    def forward(self, x):
        u = x * self.log_gain.exp()
        return u.asinh(), (self.log_gain - u.square().log1p() / 2).sum(-1)


def autoencoder(**options):
    encoder, decoder = nn.Sequential(nn.Linear(8, 2), nn.Dropout(0.05)), nn.Linear(2, 8)
    encoder[0].weight.data = torch.pca_lowrank(X, 2)[2].T.contiguous() / 10

    def loss(codes, batch):
        return {"reconstruction": (decoder(codes) - batch["x"]).square().sum(1)}

    return te.GEMTrainer(te.GaussianMixture(3, 2), encoder=encoder, loss=loss, **options), decoder


def adam(parameters):
    return torch.optim.Adam(parameters, 0.1)


@pytest.mark.parametrize(
    "optimizer",
    [adam, lambda p: torch.optim.SGD(p, 300.0), lambda p: torch.optim.LBFGS(p, max_iter=4)],
)
def test_a_flow_never_lowers_a_true_likelihood(optimizer):
    x, flow, model = (Z / 3).sinh(), Unbend(), te.GaussianMixture(3, 2)
    fit = te.GEMTrainer(model, optimizer, encoder=flow).fit(x, max_iter=120, tol=0)
    codes, log_det = flow(x)
    assert fit.history.diff().min() > -1e-3 and fit.history[-1] > fit.history[0]
    assert fit.log_likelihood.item() == approx((model(codes) + log_det).sum().item(), abs=0.01)
    assert optimizer is not adam or flow.log_gain.abs().max() < 0.6


def test_an_encoder_that_could_shrink_its_codes_is_refused():
    model, encoder = te.GaussianMixture(3, 2), nn.Linear(8, 2)
    for call in ("fit", "step"):
        with pytest.raises(ValueError, match=r"log_determinant.*loss=.*freeze"):
            getattr(te.GEMTrainer(model, encoder=encoder), call)(X)
    assert all(slot.is_placeholder for slot in model.find())
    fit = te.GEMTrainer(model, encoder=encoder.requires_grad_(False)).fit(X)
    assert fit.converged and fit.log_likelihood.item() == approx(model(encoder(X)).sum().item())


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (X, {"max_iter": 150, "tol": 0}),
        (X, {"epochs": 30, "batch_size": 128}),
        (DataLoader(TensorDataset(X, Y), 120, shuffle=True), {"epochs": 30, "fields": ("x", None)}),
    ],
    ids=["whole", "cut", "loader"],
)
def test_whitened_codes_keep_their_scale_and_a_closures_decoder_learns(data, options):
    trainer, decoder = autoencoder(
        optimizer=lambda p: torch.optim.Adam([{"params": p[:2]}, {"params": p[2:], "lr": 0.1}])
    )
    fit, codes = trainer.fit(data, **options), trainer.encode(X)
    assert "epochs" in options or fit.history.diff().min() > -1e-3
    assert_close(codes.T.cov(), torch.eye(2), atol=0.25, rtol=0)
    assert (decoder(trainer.network.encoder[0](X)) - X).square().mean() < 0.05 * X.var()
    assert adjusted_rand_score(Y, trainer.model.predict(codes)) > 0.95
    assert fit.log_likelihood.item() == approx(trainer.model(codes).sum().item(), abs=0.01)
    assert trainer.network.encoder.training


def test_an_encoder_on_covariates_with_a_supervised_loss():
    trunk, probe = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 3)
    model = te.Normal(mean=nn.Linear(8, 1))

    def loss(features, batch):
        return nn.functional.cross_entropy(probe(features), batch["target"])

    trainer = te.GEMTrainer(model, encoder=trunk, encodes="given", loss=loss, clip=1.0)
    y = (Y == 1) + 0.1 * torch.randn(600)
    trainer.fit({"x": y, "given": X, "target": Y}, epochs=60, batch_size=100)
    assert model.covariance.item() < 0.03 and (probe(trunk(X)).argmax(1) == Y).float().mean() > 0.8
    assert "mean.weight" in str(trainer) and trainer.plan()["encoder.0.bias"] == "gradient"
    assert trainer.plan()["mean.weight"] == "closed form"


def test_the_plan_shows_every_choice():
    model, encoder = te.GaussianMixture(2, 2).freeze("weights"), Unbend()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert te.GEMTrainer(model, optimizer, encoder=encoder, gradient="means").plan() == {
        "weights": "frozen",
        "components.mean": "gradient",
        "components.covariance": "closed form",
        "encoder.log_gain": "not in the optimizer",
    }


def test_clipping_and_schedulers():
    model = te.Normal(mean=0.0, covariance=1.0).freeze("covariance")
    trainer = te.GEMTrainer(
        model,
        lambda p: torch.optim.SGD(p, 1.0),
        gradient="mean",
        clip=2.0,
        scheduler=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    for _ in range(3):
        trainer.step([100.0])
    assert model.mean.item() == approx(2 + 1 + 0.5)
    trainer, _ = autoencoder(
        optimizer=adam,
        scheduler=lambda o: lr_scheduler.ReduceLROnPlateau(
            o, patience=0, threshold=1e9, threshold_mode="abs"
        ),
    )
    trainer.fit(X, epochs=3, batch_size=300)
    assert trainer.optimizer.param_groups[0]["lr"] == approx(0.1 / 100)


@pytest.mark.parametrize("by_network", [False, True])
def test_early_stopping_returns_to_the_best_held_out_iteration(by_network):
    x, held_out = torch.randn(120, 2), torch.randn(500, 2)
    model = te.GaussianMixture(8, 2, "diag")
    trainer = te.GEMTrainer(model, adam, encoder=Unbend() if by_network else None)
    fit = trainer.fit(x, validation=held_out, patience=3, restarts=1)
    assert fit.status == "stopped" and fit.held_out.argmax() == fit.n_iter - 3
    log_det = trainer.network.encoder(held_out)[1].mean() if by_network else 0
    assert (model(trainer.encode(held_out)).mean() + log_det).item() == approx(
        fit.held_out.max().item(), 1e-5
    )


def test_a_trainers_state_dict_resumes_its_steps():
    first, second = (autoencoder()[0] for _ in "ab")
    first.network.encoder.eval(), second.network.encoder.eval()  # no dropout
    for batch in X.split(200):
        first.step(batch)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for batch in X.split(200):
        assert_close(first.step(batch), second.step(batch), atol=0, rtol=0)


def test_an_hmm_on_the_codes_of_ragged_sequences():
    truth = te.HMM(
        te.Normal(mean=6 * torch.eye(2), covariance=1.0), transition=[[0.9, 0.1], [0.1, 0.9]]
    )
    x = [(truth.sample(n) / 3).sinh() for n in (90, 5, 60, 120)]
    model, flow = te.HMM(te.Normal(n_features=2), 2), Unbend()
    fit = te.GEMTrainer(model, adam, encoder=flow).fit(x, max_iter=30, tol=0)
    expected = sum(model(codes) + log_det.sum() for codes, log_det in map(flow, x))
    assert fit.history.diff().min() > -1e-3 and fit.log_likelihood.item() == approx(
        expected.item(), abs=0.01
    )
