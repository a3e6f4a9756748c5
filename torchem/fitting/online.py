"""Stepwise EM, for the user's own loop."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..composites import Mixture
from ..composites.alternatives import Alternatives
from ..data import Dataset, Fields, Rows, Source, names_in
from ..data.batches import named_fields
from ..fingerprint import fingerprints
from ..kernels import Plan
from ..model import Model, with_aligned
from ..numerics import all_hold, log_sum_exp, may_hold, weighted_total
from ..parameters import Slot
from ..ranks import Ranks
from ..statistics import Statistics, add_up, scaled
from .assignments import ASSIGNMENTS, assign
from .driver import check_model, prepared
from .loop import Snapshot
from .moves import can_move
from .options import Options
from .rescue import refuse_impossible_rows, release_zeros, rescue
from .revival import revive
from .start import start

__all__ = ["FORGETTING", "OnlineEM"]

# Step t's statistics enter the running ones with weight t to the minus this.
FORGETTING = 0.6
# A model that comes with values counts as this many steps already taken.
_TRUSTED_STEPS = 10
# Steps between looks at the columns' units and at dead components.
_UPKEEP = 10
# A component is dead with under this many rows, or so few where its weight promised many.
_FEW_ROWS, _MANY_ROWS = 0.01, 10


def _thinned(past: Statistics, rate: float, t: int) -> Statistics:
    """Drop stored rows at random, so that the sample forgets old data as the sums do.

    It forgets more slowly if the batches are small, since they could not fill it otherwise.
    """
    if past.sample is None:
        return past
    chance = fingerprints(torch.constant_pad_nd(past.sample, (0, 1), t)) % 2**20 / 2**20
    dropped = chance < rate * (past.n / len(past.sample)).clamp_max(1)
    return replace(past, sample=past.sample.masked_fill(dropped.unsqueeze(1), torch.nan))


class OnlineEM(nn.Module):
    """Each step blends a batch's statistics into running ones, and takes an M-step from those.

    It moves only parameters with a closed form, needs no gradients, and never reads from a device
    after the first batch, which starts a fresh model. Its `state_dict` holds the model too.

    Args:
        momentum: the weight that the past keeps, from 0 to 1.
        schedule: or the weight of step t, from t = 1. The default is (t + 1)^-0.6, or
            (t + 10)^-0.6 for a model that comes with values.
        assignment: "soft" is the posterior, "hard" its mode, and "sinkhorn" the nearest one that
            gives each component an equal share of the batch, or its weight if those are frozen.
        temperature: divides the log-posterior; a function of t anneals it.
        revive: move components that get no rows to where the data is poorly explained.
        n_rows: the size of the whole data, against which a prior is weighed.
        process_group: add each step's statistics over these processes.

    >>> import torchem as te
    >>> online = OnlineEM(te.Poisson(rate=1.0), momentum=0.5)
    >>> _ = online.step([4, 6])
    >>> round(online.model.rate.item(), 4)
    3.0
    """

    _loaded_sample: Tensor | None = None

    def __init__(
        self,
        model: Model,
        *,
        momentum: float | None = None,
        schedule: Callable[[int], float] | None = None,
        assignment: str = "soft",
        temperature: float | Callable[[int], float] = 1.0,
        revive: bool = True,
        n_rows: float | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        check_model(model)
        if momentum is not None and (schedule is not None or not 0 <= momentum < 1):
            raise ValueError("Give a momentum of at least 0 and below 1, or a schedule, not both.")
        if assignment not in ASSIGNMENTS:
            raise ValueError(f"assignment must be one of {ASSIGNMENTS}, not {assignment!r}.")
        if (assignment != "soft" or temperature != 1) and not isinstance(model, Mixture):
            raise ValueError("assignment and temperature are for a Mixture.")
        self.model, self.momentum, self.schedule = model, momentum, schedule
        self.assignment, self.temperature, self.revive = assignment, temperature, revive
        self.n_rows, self.ranks = n_rows, Ranks(process_group)
        self.n_steps = self.head_start = 0
        self.running: Statistics | None = None
        self._loaded: list[Tensor] = []
        # Each component's rows since the last upkeep, and the bad batches.
        self.recent, self.skipped = torch.zeros((), device="cpu"), torch.zeros((), device="cpu")

    def forward(self, x: Any, **aligned: Any) -> Tensor:
        return self.model(x, **aligned)

    @property
    def n_skipped(self) -> int:
        """The batches that a device skipped, for NaN or probability 0. On the host they raise."""
        return int(self.skipped)

    def step(
        self,
        batch: Any,
        *,
        fields: Fields = None,
        only: Container[Slot] | None = None,
        **aligned: Any,
    ) -> Tensor:
        """One update from one batch; returns its mean log-likelihood before the update.

        The keywords are those of the forward pass. A class that `labels` leaves out keeps its
        values and their memory, and the classes' weights then average over all the batches.
        """
        return self.absorb(with_aligned(batch, **aligned), fields, only)[0]

    @torch.inference_mode(False)
    @torch.no_grad()
    def absorb(
        self, batch: Any, fields: Fields, only: Container[Slot] | None
    ) -> tuple[Tensor, Tensor]:
        """`step`, which also returns the weight of this rank's rows."""
        model, t = self.model, self.n_steps + 1
        if (has_priors := model.has_priors) and self.n_rows is None:
            raise ValueError("A prior counts once for all the data: pass n_rows= to the trainer.")
        rate = self._rate(t)
        with self.ranks.together(model.device.type == "cpu" or t == 1):
            if t == 1:
                rate = self._rate(t, self._begin(batch, fields))
            rows = model.read_batch(batch, fields)
            # So few rows leave a batch's own covariances singular, which float32 sums would retry.
            rows.plan.precise = len(rows) < 2 * model.n_latent * model.n_features
            fresh = self._summarize(rows, t)
            if model.device.type == "cpu" and not fresh.usable():
                fresh = self._retry(batch, fields, rows, t)
        own, fresh = fresh.n, self.ranks.total(fresh)
        earlier, usable = self._earlier(fresh, rows), fresh.usable() & (fresh.n > 0)
        running = self._blend(_thinned(earlier, rate, t), fresh, rate, rows.labels is not None)
        if self.revive and isinstance(model, Mixture) and rows.labels is None:
            running = self._revived(running, fresh, rows, rate, usable)
        if not all_hold(usable):
            running, self.skipped = running.unless(~usable, earlier), self.skipped + ~usable
        whole = running * (self.n_rows / running.n) if has_priors and self.n_rows else running
        model.m_step(whole, only=only)
        if t == 1:
            model._name_columns(names_in(named_fields(batch, fields, model)) | model._column_names)
        self.running, self.n_steps = running, t
        return fresh.log_likelihood / fresh.n, own

    def _retry(self, batch: Any, fields: Fields, rows: Rows, t: int) -> Statistics:
        """Mend values that give a batch probability 0, or refuse it and leave them as they were."""
        model, snapshot = self.model, Snapshot(self.model)
        data = Dataset(
            self._source(batch, fields), model, (model.dtype, model.device), Plan(), False
        )
        try:
            release_zeros(model, self.n_rows or data.n)
            if t == 1 and self.ranks.group is None and not model.total(rows).isfinite().all():
                rescue(model, data, Options(restarts=1))
            if not (fresh := self._summarize(rows, t)).usable():
                refuse_impossible_rows(model, data)
        except BaseException:
            snapshot.restore()
            raise
        return fresh

    def _rate(self, t: int, head_start: int | None = None) -> float:
        self.head_start = self.head_start if head_start is None else head_start
        if self.momentum is not None:
            return 1 - self.momentum
        rate = self.schedule(t) if self.schedule else (t + self.head_start) ** -FORGETTING
        if not 0 <= rate <= 1:
            raise ValueError(f"The schedule gave {rate} at step {t}; a weight is from 0 to 1.")
        return rate

    def _source(self, batch: Any, fields: Fields) -> Source:
        return Source([named_fields(batch, fields, self.model)], {}, None, self.model)

    def _begin(self, batch: Any, fields: Fields) -> int:
        """Start and place a fresh model. Returns the steps that its values are worth."""
        model, slots = self.model, self.model.find()
        starts = any(slot.is_placeholder for slot in slots)
        if starts or any(slot.follows_data for slot in slots):
            source = self._source(batch, fields)
            with prepared(model, source, Plan(), starts, self.ranks) as (data, commit):
                start(model, data, Options(), searches=False, twins=True)
                commit()
        self.ranks.share(model)
        return 1 if starts else _TRUSTED_STEPS

    def _summarize(self, rows: Rows, t: int) -> Statistics:
        model: Any = self.model
        spread = (
            None
            if self.running is None or not t % _UPKEEP
            else self.running.spread().to(model.device)
        )
        temperature = self.temperature(t) if callable(self.temperature) else self.temperature
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, not {temperature!r}.")
        if self.assignment == "soft" and temperature == 1:
            return model.summarize(rows, model.expect_all([rows]), spread)
        joint, frozen = model.per_row(model.joint, rows), model.mixing.find()[0].frozen
        target = model.log_weights().exp() if frozen else joint.new_ones(joint.shape[:-1]).double()
        shares = assign(joint, rows.weights(), self.assignment, temperature, target)
        chunks = list(model.components.chunks([model.below(rows)]))
        pieces = zip(chunks, shares.split([len(chunk) for chunk in chunks], -1))
        sums = (
            shares.sum(-1).unsqueeze(-2),
            add_up(model.components.statistics(*piece) for piece in pieces),
        )
        return model.summarize(
            rows, (weighted_total(log_sum_exp(joint), rows.weight), sums), spread
        )

    def _earlier(self, fresh: Statistics, rows: Rows) -> Statistics:
        if self._loaded:
            self.running, self._loaded = fresh.with_tensors(self._loaded), []
            self.running.sample = self._loaded_sample
        if self.running is not None:
            device, sample = fresh.n.device, self.running.sample
            moved = self.running.n.device != device
            earlier = fresh.with_tensors(self.running.tensors()) if moved else self.running
            return replace(earlier, sample=None if sample is None else sample.to(device))
        earlier = self.model.as_statistics(fresh)
        if self.head_start == 1 and rows.labels is not None and isinstance(self.model, Mixture):
            # The start could only guess at a class that it did not see.
            trust = (fresh.sums[0].squeeze(-2) > 0).double().clamp_min(1e-6)
            earlier.sums = earlier.sums[0], self._by_component(earlier.sums[1], trust)
        return earlier

    def _by_component(self, sums: Any, factors: Tensor) -> Any:
        if isinstance(self.model.components, Alternatives):
            return tuple(map(scaled, sums, factors.unbind(-1)))
        return scaled(sums, factors)

    def _blend(
        self, earlier: Statistics, fresh: Statistics, rate: float, labelled: bool
    ) -> Statistics:
        if not (labelled and isinstance(self.model, Mixture)):
            return (1 - rate) * earlier + rate * fresh
        running = (1 - rate) * replace(earlier, sums=()) + rate * replace(fresh, sums=())
        kept = 1 - rate * (fresh.sums[0].squeeze(-2) > 0).double()
        own = add_up([self._by_component(earlier.sums[1], kept), scaled(fresh.sums[1], rate)])
        average = min(rate, 1 / (self.n_steps + 1 + self.head_start))
        return replace(running, sums=(earlier.sums[0].lerp(fresh.sums[0], average), own))

    def _revived(
        self, running: Statistics, fresh: Statistics, rows: Rows, rate: float, usable: Tensor
    ) -> Statistics:
        model: Any = self.model
        recent = self.recent.to(model.device) if self.recent.ndim else 0
        self.recent = recent + fresh.sums[0].squeeze(-2).where(usable, 0.0)
        if (self.n_steps + 1) % _UPKEEP:
            return running
        counts, recent, self.recent = (
            running.sums[0].squeeze(-2),
            self.recent,
            torch.zeros((), device="cpu"),
        )
        row = (fresh.n / self.ranks.total(fresh.n.new_full((), len(rows)))).clamp_max(1)
        promised = counts / running.n * recent.sum(-1, keepdim=True)
        starved = (recent < _FEW_ROWS * row) & (promised > _MANY_ROWS * row)
        dead = (starved | (counts < _FEW_ROWS * row * rate)) & usable
        if (
            model.conditional
            or rows.groups is not None
            or not (may_hold(dead) and can_move(model, rows))
            or self.ranks.any(not len(rows))
        ):
            return running
        return replace(running, sums=revive(model, rows, running.sums, dead, self.ranks.total))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Not as buffers, which `.half()` would round and whose shapes the first batch decides."""
        state = {"recent": self.recent, "skipped": self.skipped}
        sample = self._loaded_sample if self.running is None else self.running.sample
        state |= {} if sample is None else {"sample": sample}
        state["steps"] = torch.tensor([self.n_steps, self.head_start], device="cpu")
        tensors = self._loaded if self.running is None else self.running.tensors()
        state |= {f"running_{index}": tensor for index, tensor in enumerate(tensors)}
        for name, tensor in state.items():
            destination[prefix + name] = tensor.clone(memory_format=torch.contiguous_format)

    def _load_from_state_dict(
        self, state: Any, prefix: str, _: Any, strict: bool, missing: list[str], *errors: Any
    ) -> None:
        if prefix + "steps" not in state:
            missing.append(prefix + "steps")
            return
        self.n_steps, self.head_start = state[prefix + "steps"].tolist()
        self.recent = state[prefix + "recent"].to("cpu", copy=True)
        self.skipped = state[prefix + "skipped"].to("cpu", copy=True)
        self._loaded_sample = state.get(prefix + "sample")
        count = sum(name.startswith(f"{prefix}running_") for name in state)
        self.running, self._loaded = (
            None,
            [state[f"{prefix}running_{i}"].clone() for i in range(count)],
        )

    def extra_repr(self) -> str:
        momentum = "" if self.momentum is None else f", momentum={self.momentum}"
        return f"n_steps={self.n_steps}, assignment={self.assignment!r}{momentum}"
