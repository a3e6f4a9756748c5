"""An HMM's hooks: the chain over the emissions' scores, and Baum-Welch."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import grouped
from ..data import Data, Rows
from ..derived import derived
from ..families.categorical import Choice
from ..families.transitions import Transitions, log_stationary, occupancy
from ..hooks import Collect, Finding, Request, Seen, Share, Start
from ..kernels import chains
from ..numerics import weighted_total
from ..parameters import LONGEST_LOG_STEP, Information, OfLogits, Slot
from ..pieces import in_order, pieces_of
from ..statistics import add_up, completed, scaled
from .labels import log_evidence
from .regimes import start_chain
from .switch import Switch

__all__ = ["Markov"]


class Markov(Switch):
    """Rows are steps. A sequence's log-density is that of its first row, and the others have 0."""

    sequential = branches = True
    emissions: Any
    entry: Choice | None
    moves: Transitions
    lags: int

    @property
    def components(self) -> Any:
        return self.emissions

    # The tree.

    def _choices(self) -> dict[str, Any]:
        return (
            {"transition": self.moves}
            if self.entry is None
            else {"initial": self.entry, "transition": self.moves}
        )

    def named_slots(self) -> dict[str, Slot]:
        own = {
            path if name == "probs" else name: slot
            for path, choice in self._choices().items()
            for name, slot in choice.named_slots().items()
        }
        return own | {
            f"emissions.{name}": slot for name, slot in self.emissions.named_slots().items()
        }

    def closed_form_slots(self) -> list[Slot]:
        parts = *self._choices().values(), self.emissions
        return [slot for part in parts for slot in part.closed_form_slots()]

    def leaves(self, spread: Tensor) -> Iterator[tuple[Any, Tensor]]:
        yield from ((choice, spread) for choice in self._choices().values())
        yield from self.emissions.leaves(spread)

    # The chain.

    @derived
    def log_initial(self) -> Tensor:
        if self.entry is None:
            return log_stationary(self.moves.log_probs().exp())
        return self.entry.log_probs().squeeze(-2)

    @derived
    def log_transitions(self, given: Tensor | None) -> Tensor:
        """`(M, n or 1, K, K)`, for the M models of the flattened batch."""
        logs = self.moves.raws(given)["probs"].log_softmax(-1)
        return logs.reshape(-1, *logs.shape[-3:])

    def _starts(self, rows: Rows, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each sequence's first row, and whether that really is its start: a sample cuts them."""
        first = (rows.offsets() if offsets is None else offsets)[:-1].to(rows.x.device)
        return first, rows.step.index_select(0, first) == self.lags  # type: ignore[union-attr]

    def chain(self, rows: Rows, scores: Tensor | None = None) -> chains.Chain:
        k = self.n_components
        if scores is None:
            scores = self.emissions.per_row(self.emissions.log_density, self.below(rows))
        if rows.labels is not None:
            scores = scores + log_evidence(rows.labels, k)
        offsets = rows.offsets()
        whole = self._starts(rows, offsets)[1].unsqueeze(1)
        initial = self.log_initial().reshape(-1, 1, k).where(whole, -math.log(k))
        varies = chains.BY_STEP if self.moves.conditional else chains.FIXED
        transitions = self.log_transitions(rows.given)
        return chains.Chain(scores.reshape(-1, k, len(rows)), initial, transitions, offsets, varies)

    def _unflatten(self, result: Tensor) -> Tensor:
        return result.reshape(self.batch_shape + result.shape[1:])

    def sequence_scores(self, rows: Rows) -> Tensor:
        """`(*batch, S)`."""
        return self._unflatten(chains.log_likelihood(self.chain(rows), rows.plan))

    def log_density(self, rows: Rows) -> Tensor:
        totals = self.sequence_scores(rows)
        return totals.new_zeros(*self.batch_shape, len(rows)).index_copy_(
            -1, self._starts(rows)[0], totals
        )

    def responsibilities(self, rows: Rows) -> Tensor:
        return self._unflatten(chains.smooth(self.chain(rows), rows.plan).states)

    def impossible(self, rows: Rows) -> Tensor:
        chain = self.chain(rows)
        broken = ~chain.scores.amax(1).isfinite()
        if not broken.any() or not chain.scores.isnan().any():
            broken = ~chains.filter(chain, rows.plan)[1].amax(1).isfinite()
        return broken.any(0)

    def fuses(self, rows: Rows) -> bool:
        return rows.x.is_cpu

    def width(self, rows: Rows) -> float:
        # The emissions make chunks of their own, and the messages need not be cached.
        k = self.n_components
        return self.batch_shape.numel() * k * (4 * k if self.moves.conditional else 1) / 16

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        posterior = self.responsibilities(rows) * shares.unsqueeze(-2)
        return self.emissions.fill(self.below(rows), posterior, axes)

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        if known is not None or self.lags:
            raise self._lacks("that; for columns given the others, call impute()")
        self.emissions.narrow(columns, None)
        self.n_features = len(columns)

    # EM.

    def _examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        """The emissions' scores. Those of a long sequence keep no temporaries for its sums."""
        emissions = self.emissions
        pieces, places = zip(*pieces_of(emissions, self.below(rows)))

        def cast(piece: Rows, shares: Tensor) -> Tensor:
            return shares if emissions.n_latent == 1 and emissions.fuses(piece) else shares.double()

        if len(pieces) == 1:
            scores, collect = emissions.examine(pieces[0])
            return scores, lambda shares: collect(cast(pieces[0], shares))

        def sums(shares: Tensor) -> Any:
            return add_up(
                emissions.statistics(piece, cast(piece, shares[..., place]))
                for piece, place in zip(pieces, places)
            )

        return in_order([emissions.log_density(piece) for piece in pieces], places), sums

    def _weights(self, rows: Rows, shares: Tensor | None) -> Tensor | None:
        """Of each sequence, `(M, S)`."""
        if shares is None:
            return None
        first = self._starts(rows)[0]
        return shares[..., first].expand(*self.batch_shape, -1).reshape(-1, len(first))

    def expect(self, rows: Rows, shares: Tensor | None) -> tuple[Tensor, Any]:
        (scores, collect), (first, whole) = self._examine(rows), self._starts(rows)
        weight = self._weights(rows, shares)
        # Kernels keep float32 posteriors, whose range must not depend on the weights' units.
        scale = 1.0 if weight is None else weight.amax().clamp_min(1e-300)
        totals, states, pairs = chains.smooth(
            self.chain(rows, scores), rows.plan, None if weight is None else weight / scale
        )
        entries = (states[..., first].double() * whole).sum(-1).unsqueeze(-2)
        sums = (
            self._unflatten(entries),
            self._unflatten(pairs.sum(1)),
            collect(self._unflatten(states)),
        )
        return self._unflatten(weighted_total(totals, weight)), sums if weight is None else scaled(
            sums, scale
        )

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        return self.expect(rows, shares)[1]

    def _occupancy(self, length: Any) -> Tensor:
        if self.moves.conditional:
            return torch.full_like(self.log_initial(), 1 / self.n_components)
        return occupancy(self.log_initial().exp(), self.moves.log_probs().exp(), length)

    def expected_statistics(self, count: Tensor) -> Any:
        def of_sequences(like: Any) -> Any:
            """Of the same number as were seen."""
            sequences = like[0].sum(-1)
            counts = count.unsqueeze(-1) * self._occupancy(
                (count.sum() / sequences.sum()).clamp_min(1)
            )
            pairs = like[1]
            if not self.moves.has_modules:
                pairs = (counts * (1 - sequences / count.unsqueeze(-1))).unsqueeze(
                    -1
                ) * self.moves.log_probs().exp()
            entries = (sequences * self.log_initial().exp()).unsqueeze(-2)
            return entries, pairs, completed(self.emissions.expected_statistics(counts), like[2])

        return of_sequences

    def maximize(self, sums: Any, request: Request) -> None:
        entries, pairs, own = sums
        if self.entry is None:
            self.moves.maximize_stationary(pairs, entries.squeeze(-2), request)
        else:
            self.entry.maximize(entries, request)
            self.moves.maximize(pairs, request)
        self.emissions.maximize(own, request)

    def bound(self, rows: Rows, shares: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        weight, first = self._weights(rows, shares), self._starts(rows)[0]
        with torch.no_grad():
            theirs = other.chain(rows)
            totals, states, pairs = chains.smooth(theirs, rows.plan, weight)
            states = states.double()

        def expected(chain: chains.Chain) -> Tensor:
            terms = zip(chain[:3], (states, states[..., first].mT, pairs))
            return self._unflatten(
                add_up(weighted_total(a.flatten(1), b.flatten(1)) for a, b in terms)
            )

        pieces = list(self.emissions.chunks([self.below(rows)]))
        parts = zip(pieces, self._unflatten(states).split([len(piece) for piece in pieces], -1))
        q, inner = add_up(self.emissions.bound(piece, own, other.emissions) for piece, own in parts)
        entropy = self._unflatten(weighted_total(totals, weight)) - expected(theirs)
        return q.sum(-1) + expected(self.chain(rows, torch.zeros_like(states))), inner.sum(
            -1
        ) + entropy

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        assert seen is not None
        counts, below = count.unsqueeze(-1) * self._occupancy(seen.length), None
        if self.measures_information:
            posterior = self.responsibilities(seen.rows).double()
            below = Seen(self.below(seen.rows), posterior * seen.shares.unsqueeze(-2), seen.memo)
            counts = below.shares.sum(-1) if self.moves.conditional else counts
        counts = counts.clamp_min(1e-300)
        result = self.emissions.information(counts, below)
        if self.entry is not None:
            result |= self.entry.information(count / seen.length)
        if self.moves.has_modules:
            own = self.moves.curvatures(**self.moves.raws(seen.rows.given))["probs"]
            return result | self.moves.from_curvatures(
                {"probs": own * posterior.mT.unsqueeze(-1)}, count, seen
            )
        slot, moving = (
            self.moves.slots["probs"],
            1 - (self.entry is not None) / max(seen.length, 1.01),
        )
        return result | {slot: OfLogits(moving * counts.unsqueeze(-1) * slot(), LONGEST_LOG_STEP)}

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        def visits(hmm: Any, rows: Rows) -> Tensor:
            if rows.groups is not None:
                return grouped.totals(hmm, visits, rows)
            return add_up(
                hmm.responsibilities(one).double() @ one.weights() for one in hmm.chunks([rows])
            )

        counts = data.ranks.total(add_up(visits(self, rows) for rows in data))
        return self._findings(self.moves.find()[0], count, counts, data)

    # The start.

    def is_left_to_right(self) -> bool:
        edge = getattr(self.moves.slots["probs"], "edge", None)
        return edge is not None and self.n_components > 1 and not (edge != -2).tril(-1).any()

    def initialize(self, start: Start, share: Share) -> None:
        start_chain(self, start, share)

    def centres(self) -> Tensor | None:
        centres = self.emissions.centres()
        return None if centres is None else centres.mean(-2)
