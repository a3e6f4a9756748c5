"""What all families share."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..data import Data, Rows
from ..draws import rows_at
from ..hooks import Finding, Request, Seen, Share, Start
from ..kernels import serves_entries
from ..model import Model
from ..numerics import finite, weighted_total
from ..parameters import Diagonal, Information, Predictor, Slot, probe
from ..priors import Conjugate, Prior, as_prior
from ..statistics import add_up
from .arguments import check, resolve_batch
from .climb import climb

__all__ = ["Family", "average"]

# The part of each row that every component sees at the start, since zeros are absorbing.
_SOFTENING = 0.1


def average(values: Tensor, shares: Tensor, axes: int) -> Tensor:
    """The mean of `(*batch, n, W)` under shares `(*batch, n)`, over the later batch axes."""
    later = list(range(axes, shares.ndim - 1))
    weights = shares.unsqueeze(-1)
    values = values.where(weights > 0, 0.0) * weights
    return values.sum(later) / weights.sum(later) if later else values / weights


class Family(Model):
    """A distribution with parameters of its own, held in `slots`.

    You write `log_density`, and get scoring, mixtures, `mle` and `GEMTrainer`. Add `draw` for
    sampling. For `em`, add `statistics` and `maximize`, and name their slots in `closed_form`.
    """

    is_leaf = branches = True
    closed_form: tuple[str, ...] = ()
    slots: Any
    priors: dict[str, Prior] = {}  # noqa: RUF012 (replaced, never changed)
    # Whether the log-density has second derivatives by the parameters.
    smooth = True
    # Whether NaN is integrated out.
    missing = False
    # Whether no kernel serves rows with gaps.
    slowed_by_gaps = False
    # The multiply-adds that a kernel's table costs for each distinct value in a column.
    cost_per_value = 0
    # A value inside the support, which stands in where one is masked out.
    safe = 0.0
    # The slots that hold one number a model, which reads back without an axis.
    scalars: tuple[str, ...] = ()
    # The gain in log-density for each unit of raw value, by the slots that can collapse a model.
    sharpness: ClassVar[dict[str, float]] = {}

    def __init__(self, n_features: int, batch_shape: tuple[int, ...], **slots: Any) -> None:
        super().__init__()
        self.n_features, self.batch_shape = n_features, torch.Size(batch_shape)
        self.slots = nn.ModuleDict(slots)
        self.conditional = any(predictor.conditional for predictor in self.predictors().values())

    # Parameters.

    def predictors(self) -> dict[str, Predictor]:
        return {name: slot for name, slot in self.slots.items() if isinstance(slot, Predictor)}

    @property
    def has_modules(self) -> bool:
        slots = self._modules["slots"]._modules  # type: ignore[union-attr]
        return any(isinstance(slot, Predictor) for slot in slots.values())

    def named_slots(self) -> dict[str, Slot]:
        named: dict[str, Slot] = {}
        for name, slot in self.slots.items():
            if isinstance(slot, Predictor):
                named |= {f"{slot.keyword}.{path}": one for path, one in slot.weights.items()}
            else:
                named[name] = slot
        return named

    def closed_form_slots(self) -> list[Slot]:
        if self.has_modules:
            return []
        slots = (self.slots[name] for name in self.closed_form if self.absorbs_prior(name))
        return [slot for slot in slots if not slot.frozen]

    def leaves(self, spread: Tensor) -> Iterator[tuple[Any, Tensor]]:
        yield self, spread

    def raws(
        self, given: Tensor | None = None, *only: str, dtype: torch.dtype = torch.float64
    ) -> dict[str, Tensor]:
        """Each slot's raw values for each row, `(*batch, n, *event)`, or with 1 in place of n."""
        axis = len(self.batch_shape)
        return {
            name: slot(given, dtype)
            if isinstance(slot, Predictor)
            else slot.read().type(dtype).unsqueeze(axis)
            for name, slot in self.slots.items()
            if name in only or not only
        }

    def suits_entries(self, rows: Rows) -> bool:
        """Whether float32 networks give the raw values, and `entry_scores` would serve the rows."""
        if not self.conditional or self.missing or rows.plan.gaps or self.dtype != torch.float32:
            return False
        networks = all(one.returns_raw and not one.linear for one in self.predictors().values())
        return networks and serves_entries(rows.x, self.batch_shape.numel(), rows.plan)

    def constants(self) -> dict[str, Tensor]:
        """`raws` without the axis of the rows, for a family that takes no covariates."""
        return {
            name: slot.read()
            if isinstance(slot, Slot)
            else slot(None).squeeze(len(self.batch_shape))
            for name, slot in self.slots.items()
        }

    def raws_by_row(self, given: Tensor | None) -> dict[str, Tensor]:
        """`raws` in torch's layout: `(*batch, *event)`, after the rows if there are covariates."""
        axis, rows = len(self.batch_shape), () if given is None else (len(given),)
        raws = {name: raw.movedim(axis, 0) for name, raw in self.raws(given).items()}
        return {
            name: (raw if rows else raw[0]).expand(*rows, *self.batch_shape, *raw.shape[axis + 1 :])
            for name, raw in raws.items()
        }

    def raws_at(self, index: Tensor, given: Tensor | None, *only: str) -> dict[str, Tensor]:
        """`raws` of the listed models of the flattened batch, `(n, *event)`."""
        return self.pick(self.raws(given, *only), index)

    def pick(self, raws: dict[str, Tensor], index: Tensor) -> dict[str, Tensor]:
        axis, picked = len(self.batch_shape), {}
        for name, raw in raws.items():
            n, *event = raw.shape[axis:]
            flat = raw.expand(*self.batch_shape, n, *event).reshape(-1, *event)
            places = index * n + torch.arange(n, device=index.device) if n > 1 else index
            own = rows_at(flat, places)
            picked[name] = own.clone() if len(flat) == 1 else own  # a subclass may write to it
        return picked

    def user_value(self, name: str) -> Tensor:
        """A value in float64 in the shape that users see, with all its batch axes."""
        slot = self.slots[name] if name in self.slots else self.named_slots()[name]
        value = (
            slot() if isinstance(slot, Slot) else slot.constraint.to_value(self.constants()[name])
        )
        return value[..., 0] if name in self.scalars else value

    def set_value(self, name: str, value: Tensor) -> None:
        slot = self.named_slots()[name]
        value = value.unsqueeze(-1) if name in self.scalars else value
        resolve_batch(slot.raw.shape, value.shape)
        raw = check(slot.constraint, value.expand(slot.raw.shape), name)
        slot.give(raw)
        slot.settle(assigned=True)

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        """The least and greatest raw values of some slots."""
        return {}

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        findings = []
        for name, sign in self.sharpness.items():
            slot = self.slots[name]
            if isinstance(slot, Slot) and not slot.frozen:
                raw, limit = sign * slot.read(), sign * self.limits(data.spread)[name][sign > 0]
                # Concentrations that share one ceiling each stay somewhat below it.
                collapsed = (raw > limit - 1).any(-1) & (count > 0)
                gain = (raw - raw.amin(-2, keepdim=True)).sum(-1) if self.batch_shape else 0.0
                findings.append(
                    Finding("floor", slot, collapsed, (count * gain).where(collapsed, 0.0))
                )
        return findings

    # Priors.

    def adopt_prior(self, name: str, prior: Any) -> dict[str, Any]:
        """The entries that a user's prior on one slot makes in `priors`."""
        if prior is None:
            return {name: None}
        adopted = as_prior(prior, self.named_slots()[name], name)
        self.try_prior(name, adopted)
        return {name: adopted}

    @torch.no_grad()
    def try_prior(self, name: str, prior: Prior) -> None:
        """Refuse a prior that would broadcast the parameter, or cannot be evaluated on it."""
        slot, spread = self.named_slots()[name], torch.ones(self.n_features, device=self.device)
        shape = tuple(slot.raw.shape)
        try:
            if isinstance(prior, Conjugate):
                prior.counts.expand(slot.constraint.logs(slot.read()).shape)  # type: ignore[attr-defined]
            elif hasattr(density := getattr(prior, "density", None), "batch_shape"):
                value = self.user_value(name)
                value.new_empty(density.batch_shape + density.event_shape).expand_as(value)  # type: ignore[union-attr]
            prior.log_density(self, name, spread.double())
        except RuntimeError as error:
            raise ValueError(f"The prior does not suit {name}, of shape {shape}: {error}") from None

    def absorbs_prior(self, name: str) -> bool:
        """Whether `maximize` takes account of any prior on this slot."""
        return name not in self.priors

    def anchors(self, count: float) -> dict[str, Prior]:
        """Priors that are worth `count` rows drawn from the present values."""
        raise self._lacks("a prior from its own values; freeze it, or use set_prior()")

    # The support.

    def supports(self, x: Tensor) -> Tensor:
        """Which entries lie in the support, whatever the parameters. NaN does not."""
        return x.isfinite()

    def tolerates(self, x: Tensor) -> Tensor:
        return x.isnan() & self.missing

    def tails(self, x: Tensor, **raws: Tensor) -> tuple[Tensor, Tensor]:
        """`log_tails` for each entry of the support, from `raws`."""
        raise self._lacks("a distribution function, which censoring needs")

    def log_tails(self, rows: Rows) -> tuple[Tensor, Tensor]:
        x = rows.x.double().floor() if self.discrete else rows.x.double()
        inside = self.supports(x)
        lower, upper = self.tails(x.where(inside, self.safe), **self.raws(rows.given))
        beyond, certain = torch.full_like(x, -torch.inf), 0 * x.nan_to_num(torch.nan, 0, 0)
        lower = lower.where(inside, beyond.where(x < self.safe, certain))
        return lower[..., 0], upper.where(inside, beyond.where(x > self.safe, certain))[..., 0]

    # The start.

    def gather(self, start: Start, share: Share, blocks: Any, sums: Any = None) -> Any:
        """`statistics`, or other `sums`, added over the data or over a list of rows."""
        total = add_up(
            (sums or self.statistics)(start.view(rows), share(rows))
            for block in blocks
            for rows in block.chunks(max(1, self.width(start.view(block))))
        )
        return blocks.ranks.total(total) if isinstance(blocks, Data) else total

    def initialize(self, start: Start, share: Share) -> None:
        if not any(slot in start.request.slots for slot in self.find()):
            return
        if self.has_modules:
            self._start_from_constants(start, share)
            return

        def softened(rows: Rows) -> Tensor:
            hard = share(rows)
            return hard.lerp(hard.mean(-2, keepdim=True), _SOFTENING) if hard.ndim > 1 else hard

        self.guess(start, softened if any(slot.edge is not None for slot in self.find()) else share)

    def guess(self, start: Start, share: Share) -> None:
        """Set the requested slots of a family that has no modules."""
        wanted = {name: slot for name, slot in self.slots.items() if slot in start.request.slots}
        if others := [slot for name, slot in wanted.items() if name not in self.closed_form]:
            rows, shares = start.view(start.sample), share(start.sample)
            climb(lambda: weighted_total(self.per_row(self.log_density, rows), shares), others)
        if len(others) < len(wanted):
            self.maximize(self.gather(start, share, start.data), start.request)

    def _start_from_constants(self, start: Start, share: Share) -> None:
        """Start a twin that has constants in place of the modules; linear maps begin as those."""
        predictors, twin, request = self.predictors(), copy.copy(self), start.request
        placement = self.find()[0].placement
        constants = {
            name: Slot(one.constraint, self.batch_shape, one.event_shape, None, placement)
            for name, one in predictors.items()
        }
        twin._modules = {"slots": nn.ModuleDict({**self.slots, **constants})}
        twin.conditional = False
        slots = {*constants.values(), *(slot for slot in self.find() if slot in request.slots)}
        twin.initialize(
            replace(start, request=Request(slots, request.spread, request.negligible)), share
        )
        given = start.view(start.sample).given
        for name, predictor in predictors.items():
            predictor.start_at(constants[name].raw.detach(), request.slots, given)

    # Gradient steps.

    @property
    def measures_information(self) -> bool:
        """Whether `information` needs to see rows."""
        return self.has_modules or self.information_is_rough

    @property
    def information_is_rough(self) -> bool:
        """Whether it is only probed, so that the length of a step has to be learned."""
        unknown = type(self).curvatures is Family.curvatures
        return unknown or not all(one.linear for one in self.predictors().values())

    def curvatures(self, **raws: Tensor) -> dict[str, Tensor]:
        """One row's Fisher information for each raw value, from `raws`."""
        raise NotImplementedError

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        if type(self).curvatures is not Family.curvatures:
            raws = self.raws(None if seen is None else seen.rows.given)
            return self.from_curvatures(self.curvatures(**raws), count, seen)
        assert seen is not None
        if self not in seen.memo:
            free = [slot for slot in self.find() if not slot.frozen]
            with torch.enable_grad():
                scores = self.log_density(seen.rows).unsqueeze(-1)
            squares = (
                probe(scores, seen.shares.unsqueeze(-1), [s.raw for s in free]) if free else []
            )
            seen.memo[self] = {
                slot: Diagonal(square, slot.constraint.longest_step)
                for slot, square in zip(free, squares)
            }
        return seen.memo[self]

    def from_curvatures(
        self, curvatures: dict[str, Tensor], count: Tensor, seen: Seen | None
    ) -> dict[Slot, Information]:
        axis = len(self.batch_shape)
        result: dict[Slot, Information] = {}
        for name, curvature in curvatures.items():
            slot = self.slots[name]
            weights = count.unsqueeze(-1) if seen is None else seen.shares
            weighted = finite(curvature) * weights.view(
                weights.shape + (1,) * len(slot.event_shape)
            )
            if isinstance(slot, Predictor):
                assert seen is not None
                weighted = weighted.expand(*weights.shape, *slot.event_shape)
                result |= slot.information(seen.rows.given, weighted, weights.sum(-1), seen.memo)
            else:
                result[slot] = Diagonal(weighted.sum(axis), slot.constraint.longest_step)
        return result

    def extra_repr(self) -> str:
        sizes = f"n_features={self.n_features}, batch_shape={tuple(self.batch_shape)}"
        return sizes + ", missing=True" * self.missing
