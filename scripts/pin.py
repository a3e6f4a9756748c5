"""Pin what a release stores, for tests/test_saved.py to open with every later one.

    PYTHONPATH=RELEASE:RELEASE/tests python scripts/pin.py VERSION

RELEASE is a checkout of that release. This writes tests/saved/VERSION.pt.xz. The tests rebuild
trainers and fits from the recipes here, so add recipes freely and leave those that exist alone.
"""

import contextlib
import copy
import io
import lzma
import pickle
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import distributions, nn
from zoo import COVARIANCE_TYPES, ZOO, OnlyDensity, Specimen, has_m_step

import torchem as te

SAVED = Path(__file__).parents[1] / "tests" / "saved"
ROWS = 200


class Reconstruction(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Linear(2, 4, dtype=torch.float64)

    def forward(self, codes, batch):
        return (self.decoder(codes) - batch["x"]).square().sum(1)


# A user's own classes are pickled by these names, so that their modules may move.
USERS_CLASSES = {"family": OnlyDensity, "loss": Reconstruction}


def dumps(thing):
    pickler = pickle.Pickler(file := io.BytesIO(), 4)
    names = {id(kind): name for name, kind in USERS_CLASSES.items()}
    pickler.persistent_id = lambda part: names.get(id(part))
    pickler.dump(thing)
    return file.getvalue()


def loads(pickled):
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    unpickler.persistent_load = USERS_CLASSES.__getitem__
    return unpickler.load()


def read(release):
    contents = lzma.decompress((SAVED / f"{release}.pt.xz").read_bytes())
    return torch.load(io.BytesIO(contents), weights_only=True)


def train(model, data, **options):
    """The model's default fit. `data` holds `x` and the keywords that go with it."""
    return (te.em if has_m_step(model) else te.mle)(model, **options, **_keywords(data))


def _keywords(data):
    return {"data" if name == "x" else name: value for name, value in data.items()}


def datasets():
    """By name, `x` and its keywords: a sample of each kind in the zoo, and some more."""
    drawn = {}
    for name in ZOO:
        x, given = Specimen(name, "cpu").draw(ROWS, seed=0)
        drawn[name] = {"x": x, **given}
    emissions = te.Normal(mean=[[0.0], [4.0]], covariance=1.0)
    chains = te.HMM(emissions, transition=[[0.9, 0.1], [0.2, 0.8]]).double().sample((3, 70))
    x, given = drawn["gmm-full"]["x"], torch.randn(3, 70, 2, dtype=torch.float64)
    wide = x @ torch.randn(2, 4, dtype=x.dtype) + 0.1 * torch.randn(ROWS, 4, dtype=x.dtype)
    return drawn | {
        "chains": {"x": chains, "lengths": torch.tensor([70, 55, 62])},
        "driven-chains": {"x": chains, "given": given},
        "count-chains": {"x": torch.poisson(1 + 2 * chains.abs())},
        "float32": {"x": x.float()},
        "wide": {"x": wide},
    }


def network(outputs=1):
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, outputs))


def _with_prior(name, path, prior):
    return name, lambda: ZOO[name].fresh().set_prior(path, prior)


def _hmm(data="chains", emissions=te.Normal, **options):
    return data, lambda: te.HMM(emissions(), 2, **options)


WISHART = te.NormalInverseWishart(scale=[[3.0, 0.5], [0.5, 2.0]], df=9, mean=[1.0, 1.0])
DIAGONAL = {"covariance_type": "diag"}
# By name: the data's name, and what makes the model before its fit.
MODELS = {
    **{name: (name, kind.fresh) for name, kind in ZOO.items()},
    "gmm-float32": ("float32", lambda: te.GaussianMixture(3, 2)),
    "gmm-batch": ("gmm-full", lambda: te.GaussianMixture(3, 2, batch_shape=(2,))),
    "gmm-frozen": (
        "gmm-full",
        lambda: te.GaussianMixture(3, 2, weights=[0.2, 0.3, 0.5]).freeze("weights"),
    ),
    "hmm": _hmm(),
    "hmm-poisson": _hmm("count-chains", te.Poisson),
    "hmm-stationary": _hmm(initial="stationary"),
    "hmm-zeros": _hmm(initial=[1, 0], transition=[[0.9, 0.1], [0, 1]]),
    "hmm-lags": _hmm(emissions=lambda: te.Normal(mean=nn.Linear(1, 1)), lags=1),
    "hmm-list": ("chains", lambda: te.HMM([te.Normal(), te.Laplace()])),
    "hmm-driven": (
        "driven-chains",
        lambda: te.HMM(te.Normal(), 2, transition_logits=nn.Linear(2, 4)),
    ),
    "module": ("poisson-regression", lambda: te.Poisson(log_rate=nn.Sequential(nn.Linear(2, 1)))),
    "network": ("linear", lambda: te.Normal(mean=network())),
    "from-torch-module": (
        "linear",
        lambda: te.from_torch(distributions.Gumbel, loc=nn.Linear(2, 1)),
    ),
    "from-torch-mapped": (
        "gmm-full",
        lambda: te.from_torch(distributions.MultivariateNormal(torch.zeros(2), torch.eye(2))),
    ),
    "prior-dirichlet": _with_prior(
        "gmm-full", "weights", distributions.Dirichlet(torch.tensor([9.0, 5.0, 2.0]))
    ),
    "prior-beta": _with_prior("bernoulli", "probs", distributions.Beta(30.0, 10.0)),
    "prior-gamma": _with_prior("poisson", "rate", distributions.Gamma(20.0, 30.0)),
    "prior-wishart": _with_prior("gmm-full", "covariances", WISHART),
    "prior-shrinkage": _with_prior("gmm-diag", "covariances", te.Shrinkage(5)),
    "prior-density": _with_prior("normal-full", "mean", distributions.Normal(0.0, 0.5)),
    "prior-function": _with_prior("poisson", "rate", torch.neg),
    "prior-module": _with_prior("logistic", "logits.weight", distributions.Normal(0.0, 0.3)),
    "anchored-gmm": ("gmm-full", lambda: ZOO["gmm-full"].truth().anchored(16)),
    "anchored-poisson": ("poisson-mixture", lambda: ZOO["poisson-mixture"].truth().anchored(16)),
    "mixture-head": ("regressions", lambda: te.MixtureHead(2, te.Normal(**DIAGONAL), 2)),
    "mixture-head-poisson": ("poisson-regression", lambda: te.MixtureHead(2, te.Poisson(), 2)),
    "mixture-prior": ("gmm-diag", lambda: te.MixturePrior(3, 2, **DIAGONAL)),
}


def seeded(make):
    """A module's first weights are random."""
    torch.manual_seed(0)
    return make()


def pin_model(data, make):
    model = seeded(make)
    saved = {"fresh": dumps(model)}
    fit = train(model, data, seed=0)
    saved |= {"fitted": dumps(model), "state": model.state_dict(), "history": fit.history}
    saved |= {"scores": model(**data), "n_parameters": model.n_parameters}
    if model.has_priors:
        saved["log_prior"] = model.log_prior(data["x"])
    if isinstance(model, te.MixturePrior):
        saved["kl_divergence"] = model.kl_divergence(data["x"], torch.ones_like(data["x"]))
    return saved


ADAM = partial(torch.optim.Adam, lr=0.05)
DECAY = partial(torch.optim.lr_scheduler.StepLR, step_size=4, gamma=0.95)


def gmm():
    """Far from the optimum of the data "gmm-full", and within its basin."""
    means = [[1.0, 1.0], [3.0, 2.0], [2.0, 4.0]]
    return te.GaussianMixture(3, 2, means=means, covariances=4.0, dtype=torch.float64)


def autoencoder(**options):
    encoder = nn.Linear(4, 2, dtype=torch.float64)
    model = te.GaussianMixture(3, 2, dtype=torch.float64)
    return te.GEMTrainer(model, encoder=encoder, loss=Reconstruction(), **options)


def _on_given(**options):
    model = te.Normal(mean=nn.Linear(2, 1)).double()
    return te.GEMTrainer(model, encoder=network(2).double(), encodes="given", **options)


# 0.2.4 cannot pickle a trainer that has an encoder and no momentum.
TRAINERS = {
    "online": ("gmm-full", lambda: te.OnlineEM(te.GaussianMixture(3, 2))),
    "online-hard": ("gmm-full", lambda: te.OnlineEM(gmm(), momentum=0.8, assignment="hard")),
    "online-prior": (
        "gmm-full",
        lambda: te.OnlineEM(gmm().set_prior("covariances", WISHART), n_rows=ROWS),
    ),
    "online-table": ("table", lambda: te.OnlineEM(ZOO["table"].fresh())),
    "online-regressions": ("regressions", lambda: te.OnlineEM(ZOO["regressions"].truth())),
    "online-hmm": ("chains", lambda: te.OnlineEM(te.HMM(te.Normal(), 2))),
    "gem": ("gmm-full", lambda: te.GEMTrainer(gmm(), gradient="means")),
    "gem-scheduler": (
        "gmm-full",
        lambda: te.GEMTrainer(gmm(), ADAM, gradient="means", scheduler=DECAY, clip=5.0),
    ),
    "gem-experts": ("experts", lambda: te.GEMTrainer(ZOO["experts"].truth())),
    "gem-given": ("linear", lambda: _on_given(momentum=0.9)),
    "gem-autoencoder": ("wide", lambda: autoencoder(momentum=0.9)),
    "gem-autoencoder-state": ("wide", lambda: autoencoder(optimizer=ADAM, scheduler=DECAY)),
}


def steps(trainer, data, which):
    """What each of those steps returns, on a half of the data in turn."""
    halves = [{name: value[half::2] for name, value in data.items()} for half in range(2)]
    return torch.stack([trainer.step(halves[t % 2]) for t in which])


BEFORE, AFTER = range(5), range(5, 9)


def pin_trainer(data, make, whole):
    trainer = make()
    steps(trainer, data, BEFORE)
    saved = {"state": copy.deepcopy(trainer.state_dict())}
    saved |= {"pickle": dumps(trainer)} if whole else {}
    return saved | {"steps": steps(trainer, data, AFTER)}


def _fit(trainer, make, **settings):
    return lambda **options: trainer(make(), **settings, **options)


def _gem(model, **settings):
    return lambda **options: te.GEMTrainer(model(), **settings).fit(**options)


def _validated(data, **options):
    return te.em(gmm(), data[40:], validation=data[:40], patience=None, **options)


def _hmm_start():
    return te.HMM(te.Normal(mean=[[2.0], [2.5]], covariance=4.0)).double()


# By name: the data's name, and the call, which takes it and the options of a fit.
FITS = {
    "plain-em": ("gmm-full", _fit(te.em, gmm, accelerate=False)),
    "em": ("gmm-full", _fit(te.em, gmm)),
    "em-fresh": ("student", _fit(te.em, ZOO["student"].fresh, restarts=1, seed=0)),
    "em-prior": ("gmm-full", _fit(te.em, lambda: gmm().set_prior("covariances", WISHART))),
    "em-validation": ("gmm-full", _validated),
    "hmm": ("chains", _fit(te.em, _hmm_start)),
    "mle": ("gmm-full", _fit(te.mle, gmm)),
    "mle-optimizer": (
        "poisson",
        _fit(te.mle, lambda: te.Poisson(rate=[4.0, 5.0]).double(), optimizer=ADAM, tol=1e-3),
    ),
    "mle-linear": ("logistic", _fit(te.mle, lambda: ZOO["logistic"].fresh().double())),
    "mle-module": ("poisson-regression", _fit(te.mle, lambda: MODELS["module"][1]().double())),
    "gem": ("gmm-full", _gem(gmm, gradient="means")),
    "gem-scheduler": ("gmm-full", _gem(gmm, optimizer=ADAM, gradient="weights", scheduler=DECAY)),
    "gem-module": (
        "linear",
        _gem(lambda: te.Normal(mean=nn.Sequential(nn.Linear(2, 1))).double()),
    ),
    "whole-batches": (
        "wide",
        lambda **options: autoencoder(optimizer=ADAM).fit(max_iter=12, tol=0, **options),
    ),
    "epochs": (
        "wide",
        lambda **options: autoencoder(optimizer=ADAM, scheduler=DECAY).fit(
            epochs=6, batch_size=100, **options
        ),
    ),
}


def run(name, data, **options):
    return seeded(lambda: FITS[name][1](**_keywords(data), **options))


def pin_checkpoint(name, data):
    def interrupt(progress):
        if progress.n_iter == 3:
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fit.pt"
        with contextlib.suppress(KeyboardInterrupt):
            run(name, data, checkpoint=path, checkpoint_seconds=0, callback=interrupt)
        file = path.read_bytes()
    fit = run(name, data)
    assert fit.history[-1] > fit.history[2] + 0.05, f"{name} was cut off too late"
    return {"file": file, "written": 3, "history": fit.history, "held_out": fit.held_out}


def pin_estimator(x, kind):
    from torchem.sklearn import GaussianMixture

    x, estimator = x.numpy(), GaussianMixture(3, covariance_type=kind, random_state=0)
    saved = {"fresh": dumps(estimator), "fitted": dumps(estimator.fit(x))}
    saved["scores"] = torch.tensor(estimator.score_samples(x))
    saved["partial"] = dumps(estimator.fit(x[:100]).partial_fit(x[100:150]))
    return saved | {"partial_scores": torch.tensor(estimator.partial_fit(x[150:]).score_samples(x))}


def pin_statistics(data, name):
    model = ZOO[name].truth().double()
    first, second = (
        model.e_step(**{name: value[half::2] for name, value in data.items()}) for half in range(2)
    )
    saved = {"pickle": dumps(first)}
    model.m_step(first + second)
    return saved | {"scores": model(**data)}


def pin_results(x):
    """Each with the public attributes that it had."""
    model, null = te.Mixture(te.Poisson(n_features=2), 2), te.Poisson(n_features=2)
    results = {
        "fit": (
            te.em(model, x, validation=x[:20], patience=None),
            ["log_likelihood", "history", "status", "statuses", "held_out", "n_iter", "converged"],
        ),
        "bootstrap": (te.bootstrap(model, x, 5), []),
        "selection": (te.select([null, model], x), []),
        "significance": (
            te.wald_test(model, x, lambda m: m.weights[0] - 0.5),
            ["statistic", "df", "p_value"],
        ),
    }
    saved = {
        name: {"pickle": dumps(result), "values": {one: getattr(result, one) for one in names}}
        for name, (result, names) in results.items()
    }
    saved["bootstrap"]["errors"] = results["bootstrap"][0].standard_errors["components.rate"]
    saved["selection"]["scores"] = results["selection"][0].best(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", te.FitWarning)
        saved["repaired"] = {"pickle": dumps(te.em(te.Normal(), [1.0, 1.0, 1.0])), "values": {}}
    return saved


def main(release):
    torch.manual_seed(0)
    data = datasets()
    kinds = ["gmm-full", "gmm-tied_diag", "table", "student", "regressions", "categorical"]
    contents = {
        "data": data,
        "models": {name: pin_model(data[of], make) for name, (of, make) in MODELS.items()},
        "trainers": {
            name: pin_trainer(data[of], make, not name.endswith("-state"))
            for name, (of, make) in TRAINERS.items()
        },
        "checkpoints": {name: pin_checkpoint(name, data[of]) for name, (of, _) in FITS.items()},
        "estimators": {
            kind: pin_estimator(data["gmm-full"]["x"], kind) for kind in COVARIANCE_TYPES
        },
        "statistics": {name: pin_statistics(data[name], name) for name in kinds},
        "results": pin_results(data["poisson-mixture"]["x"]),
    }
    torch.save(contents, file := io.BytesIO())
    path = SAVED / f"{release}.pt.xz"
    path.write_bytes(lzma.compress(file.getvalue()))
    print(f"{path}: {path.stat().st_size} bytes, from {te.__file__}")


if __name__ == "__main__":
    main(sys.argv[1])
