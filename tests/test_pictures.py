"""What TensorBoard and `torchem.plot` show."""

from unittest import mock

import matplotlib
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_hmm import Chained
from test_networks import X, autoencoder
from zoo import Specimen

import torchem as te

matplotlib.use("agg")
approx = pytest.approx


@pytest.fixture
def ax():
    return matplotlib.figure.Figure().add_subplot()


def test_curves_and_pictures_of_a_fit(tmp_path):
    it = Specimen("gmm-full", "cpu")
    model = it.nearby()
    fit = te.em(
        model, it.x, log_dir=tmp_path, validation=it.x[:50], patience=None, accelerate=False
    )
    events = EventAccumulator(str(tmp_path)).Reload()
    curves = {
        tag: np.array([event.value for event in events.Scalars(tag)])
        for tag in events.Tags()["scalars"]
    }
    likelihood = curves["log_likelihood"]
    assert curves["gain"] == approx(fit.history.diff().numpy() / 600, abs=1e-6)
    assert (likelihood[:-1] - 1e-6 <= curves["F"][1:]).all() and (
        curves["F"] <= likelihood + 1e-6
    ).all()
    assert (curves["Q"] < curves["F"]).all()
    assert curves["held_out_log_likelihood"][-1] == approx(model(it.x[:50]).mean().item())
    assert curves["weights/2"][-1] == approx(model.weights[2].item())
    assert (
        2.5 < curves["effective_components"][-1] < 3 and 0.2 < curves["smallest_variance"][-1] < 0.6
    )
    assert events.Tags()["images"] == ["fit"]
    assert next(tmp_path.glob("*/clusters/metadata.tsv")).read_text().split() == [
        str(k) for k in model.predict(it.x).tolist()
    ]


@pytest.mark.parametrize("call", ["fit", "step"])
def test_a_users_writer_gets_each_loss_term_and_stays_open(call):
    writer = mock.Mock()
    trainer, _ = autoencoder(writer=writer)
    getattr(trainer, call)(X, **{"epochs": 1} if call == "fit" else {})
    assert {"loss/reconstruction", "Q", "log_likelihood"} <= {
        one.args[0] for one in writer.add_scalar.mock_calls
    }
    writer.close.assert_not_called()


@pytest.mark.parametrize("name", ["nested", "zero-inflated"])
def test_a_drawn_density_has_mass_one(name, ax):
    model = Specimen(name, "cpu").truth
    grid, height = te.plot.density(model, ax=ax).lines[-1].get_data()
    assert height.sum() * (grid[1] - grid[0]) == approx(1, abs=0.01)


def test_ellipses_hold_their_mass(ax):
    model = Specimen("gmm-full", "cpu").truth
    outline = matplotlib.path.Path(te.plot.ellipses(model, ax, mass=0.8).lines[1].get_xydata())
    assert outline.contains_points(model.components.sample(5000)[:, 1]).mean() == approx(
        0.8, abs=0.02
    )


def test_states_and_curves(ax):
    it = Chained("gmm-full")
    runs = it.truth.viterbi(it.x[0]).unique_consecutive()
    assert len(te.plot.states(it.truth, it.x[0], ax).patches) == len(runs)
    fit = te.em(it.truth, it.x[0], max_iter=2, tol=0)
    assert te.plot.curves(fit, ax=ax).lines[-1].get_ydata().tolist() == fit.history.tolist()
    assert len(te.plot.density(it.truth, it.x[0], ax).collections[0].get_offsets()) == 80
