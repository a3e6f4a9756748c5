"""What each of several processes does. `test_distributed` starts them, and compares."""

import copy
import os
import signal
import sys
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from test_hmm import Chained
from test_networks import Unbend
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from zoo import TRAINERS, Specimen, gem, values

import torchem as te

WORLD = {}
SHORT = {"max_iter": 4, "tol": 0, "progress": False}


def own(n, empty=False):
    """Uneven shards, or none at all for the first rank."""
    return torch.arange(n).tensor_split([0 if empty else n // 5])[dist.get_rank()]


def assert_same_everywhere(module):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, module.state_dict())
    assert_close(*states, atol=0, rtol=0)


def specimen(name):
    torch.manual_seed(0)
    it = Specimen(name, "cpu")
    start = it.nearby()
    torch.manual_seed(dist.get_rank())
    return it, start


def shards_equal_the_whole():
    prior = torch.distributions.Dirichlet(torch.full((2,), 50.0))
    for name in ("full-gaps", "regressions", "experts", "hurdle"):
        (it, start), rows = specimen(name), own(600, name == "regressions")
        start.set_prior("weights", prior) if name != "experts" else None
        for train in it.trainers.values():
            model = copy.deepcopy(start)
            fit = train(model, it.x[rows], **it.given_at(rows), **SHORT, **WORLD)
            assert_close(
                fit.history, train(copy.deepcopy(start), it.x, **it.given, **SHORT).history
            )
            assert_same_everywhere(model)


def fresh_models_share_a_start_on_sorted_data():
    it, _ = specimen("gmm-full")
    x = it.truth.sample(9000, seed=0)
    x = x[it.truth.predict(x).argsort()]
    for train, rows in (
        (te.em, own(9000)),
        (te.mle, own(9000, True)),
        (TRAINERS["plain"], own(9000)),
    ):
        model = te.GaussianMixture(3, 2)
        assert train(model, x[rows], **WORLD).log_likelihood > it.truth(x).sum()
        assert_same_everywhere(model)


def modules_that_each_rank_draws_for_itself():
    torch.manual_seed(0)
    hours = torch.rand(300, 1).double()
    y, given, rows = torch.poisson((1 + 2 * hours).exp()), 1.7e9 + 3600 * hours, own(300)
    best = te.mle(te.Poisson(log_rate=nn.Linear(1, 1)).double(), y, given=hours).log_likelihood
    torch.manual_seed(dist.get_rank())
    for module in (nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1))):
        fit = te.mle(model := te.Poisson(log_rate=module), y[rows], given=given[rows], **WORLD)
        assert_close(fit.log_likelihood, best, atol=1e-3, rtol=0)
        assert_same_everywhere(model)


def shrinkage_sees_every_rank_s_rows():
    x = torch.randn(40, 30, generator=torch.Generator().manual_seed(0)).double()
    whole, model = (
        te.Normal(n_features=30).double().set_prior("covariance", te.Shrinkage()) for _ in "ab"
    )
    whole.m_step(whole.e_step(x))
    model.m_step(model.e_step(x[own(40)]).all_reduce())
    assert_close(model.covariance, whole.covariance)


def sequences_and_groups():
    torch.manual_seed(0)
    it, rows = Chained("gmm-diag"), own(12)
    fit = te.em(it.fresh(), it.x[rows], lengths=it.lengths[rows], seed=0, **WORLD)
    assert_close(
        fit.log_likelihood, gem(it.fresh(), it.x, **it.aligned).log_likelihood, atol=1e-3, rtol=0
    )
    (it, _), rows, groups = specimen("poisson"), own(600), torch.arange(600) % 3
    te.em(
        model := te.Poisson(n_features=2, batch_shape=3), it.x[rows], groups=groups[rows], **WORLD
    )
    assert_close(model.rate, it.x.view(-1, 3, 2).mean(0))


def statistics_reduce_by_hand():
    x = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
    shared, alone = (te.GaussianMixture(means=[[0, 0], [1, 1]], covariances=1.0) for _ in "ab")
    shared.m_step(shared.e_step(x.split([15, 85])[dist.get_rank()]).all_reduce())
    alone.m_step(alone.e_step(x))
    torch.testing.assert_close(shared.state_dict(), alone.state_dict())


def one_all_reduce_an_iteration():
    (it, start), calls = specimen("gmm-full"), []
    for count in (3, 8):
        with mock.patch.multiple(
            dist,
            **{
                name: mock.Mock(wraps=getattr(dist, name))
                for name in ("all_reduce", "all_gather_object", "broadcast")
            },
        ):
            te.em(
                copy.deepcopy(start), it.x[own(600)], max_iter=count, tol=0, progress=False, **WORLD
            )
            calls.append(
                [
                    dist.all_reduce.call_count,
                    dist.all_gather_object.call_count,
                    dist.broadcast.call_count,
                ]
            )
    assert [late - early for early, late in zip(*calls)] == [5, 0, 0]


class Spoiling:
    """The second rank's batches go bad after some passes."""

    def __init__(self, x, passes):
        self.x, self.passes = x, passes

    def __iter__(self):
        self.passes -= dist.get_rank()
        yield from (self.x, self.x * (torch.nan if self.passes < 0 else 1))


def bad_data_raises_everywhere():
    it, start = specimen("gmm-full")
    for passes in (0, 6):
        with pytest.raises(ValueError, match="nan at row 600, column 0, in batch 1"):
            te.em(start, Spoiling(it.x, passes), tol=0, progress=False, **WORLD)
        assert_same_everywhere(start)
    with pytest.raises(ValueError, match="nan at row 0"):
        te.OnlineEM(start, **WORLD).step(it.x * (torch.nan if dist.get_rank() else 1))
    with pytest.raises(ValueError, match="probability 0"):
        te.em(te.Poisson(rate=0.0), [dist.get_rank()], **WORLD)


def steps_beside_data_parallel():
    it, start = specimen("gmm-full")
    alone, model, flow = te.OnlineEM(copy.deepcopy(start)), copy.deepcopy(start), Unbend().double()
    online = te.OnlineEM(model, **WORLD)
    for _ in range(11):
        assert_close(online.step(it.x[own(600)]), alone.step(it.x))
    assert_close(values(model), values(alone.model))
    wrapped = DistributedDataParallel(copy.deepcopy(start))
    wrapped(it.x.chunk(2)[dist.get_rank()]).mean().backward()
    assert_close(
        [p.grad for p in wrapped.parameters()],
        list(torch.autograd.grad(start(it.x).mean(), list(start.parameters()))),
    )
    for encoder in (DistributedDataParallel(flow), Unbend().double()):
        trainer = te.GEMTrainer(it.fresh(), encoder=encoder, gradient="weights", **WORLD)
        for _ in range(3):
            trainer.step(it.x[own(600)])
        trainer.fit(it.x[own(600)], epochs=2, batch_size=100)
        assert trainer.fit(it.x[own(600)], **SHORT).history.diff().min() > 0
        assert_same_everywhere(trainer.network)


def only_the_first_rank_logs(folder):
    it, start = specimen("gmm-full")
    te.em(start, it.x[own(600)], log_dir=f"{folder}/{dist.get_rank()}", **SHORT, **WORLD)
    dist.barrier()
    assert os.path.isdir(f"{folder}/0") and not os.path.exists(f"{folder}/1")


def survive_a_lost_rank(folder):
    def die_once(progress):
        if (
            progress.n_iter == 5
            and dist.get_rank()
            and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    (it, start), options = specimen("nested"), {"max_iter": 9, "tol": 0, "progress": False, **WORLD}
    seen = []
    resumed = te.em(
        copy.deepcopy(start),
        it.x[own(600)],
        checkpoint=f"{folder}/fit.pt",
        checkpoint_seconds=0,
        callback=lambda progress: seen.append(progress.n_iter) or die_once(progress),
        **options,
    )
    assert seen[0] == 5
    assert_close(
        resumed.history, te.em(start, it.x[own(600)], **options).history, rtol=1e-12, atol=0
    )


if __name__ == "__main__":
    warnings.simplefilter("error", te.FitWarning)
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=60)))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group(
        "gloo", store=attempt, rank=rank, world_size=size, timeout=timedelta(seconds=60)
    )
    WORLD["process_group"] = dist.group.WORLD
    if sys.argv[1] == "restart":
        survive_a_lost_rank(sys.argv[2])
    else:
        shards_equal_the_whole()
        fresh_models_share_a_start_on_sorted_data()
        modules_that_each_rank_draws_for_itself()
        shrinkage_sees_every_rank_s_rows()
        sequences_and_groups()
        statistics_reduce_by_hand()
        one_all_reduce_an_iteration()
        bad_data_raises_everywhere()
        steps_beside_data_parallel()
        only_the_first_rank_logs(sys.argv[2])
    dist.destroy_process_group()
