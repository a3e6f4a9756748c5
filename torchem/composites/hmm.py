"""Hidden Markov models: the calls that users make."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import functional, grouped
from ..data import (
    Batch,
    Layout,
    Rows,
    Tally,
    as_tensor,
    by_name,
    check_fields,
    is_listed,
    sequences_of,
)
from ..families.arguments import Shape, resolve_size
from ..families.categorical import Choice
from ..families.transitions import Transitions, log_stationary
from ..kernels import Plan, chains
from ..model import Model
from ..numerics import all_finite, log_sum_exp
from ..parameters import Device
from .markov import Markov
from .mixture import Mixture

__all__ = ["HMM"]


class HMM(Markov):
    """A Markov chain of hidden states, each of which emits from its own distribution.

    p(x) = Σ over paths z of initial[z₀] Πₜ transition[zₜ₋₁, zₜ] Πₜ emissions[zₜ](xₜ)

    `emission` is as `Mixture`'s component. `x` is one sequence `(T, D)` or `(T,)`, a padded batch
    `(B, T, D)` with `lengths`, or a list of sequences. Weights are per sequence; `given` and
    `labels` are per step. Results come back in the form of `x`, with 0 or -1 in the padding.

    Args:
        initial: `(K,)`, or "stationary" for the limit of the transitions.
        transition: `(K, K)`, from row to column. Given zeros stay.
        transition_logits: its logits, or a module that gives K² of them from the `given` of the
            step that is entered.
        lags: put this many previous observations, newest first, in front of each step's `given`.
            Each sequence is then scored given its first `lags` steps.

    >>> import torchem as te
    >>> hmm = HMM(te.Poisson(rate=[[1.0], [9.0]]), transition=[[0.9, 0.1], [0.1, 0.9]])
    >>> hmm.viterbi([0, 4, 1, 9, 4, 10])
    tensor([0, 0, 0, 1, 1, 1])
    """

    def __init__(
        self,
        emission: Model | Sequence[Model],
        n_states: int | None = None,
        *,
        initial: Any = None,
        transition: Any = None,
        transition_logits: Any = None,
        lags: int = 0,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if (stationary := isinstance(initial, str)) and initial != "stationary":
            raise ValueError(f"initial must be probabilities or 'stationary', not {initial!r}.")
        if isinstance(initial, torch.nn.Module):
            raise TypeError("initial cannot be a module. Give probabilities, or 'stationary'.")
        forms = {"transition": transition, "transition_logits": transition_logits}
        values = {name: (value, 2) for name, value in forms.items()}
        values["initial"] = None if stationary else initial, 1
        emissions, placement = self._arrange(emission, n_states, values, batch_shape, device, dtype)
        k, batch = self.n_components, self.batch_shape
        self.entry = None if stationary else Choice(k, batch, placement, initial=initial)
        self.moves, self.emissions = Transitions(k, batch, placement, **forms), emissions
        self.conditional = self.moves.conditional or emissions.conditional
        self.lags = lags and resolve_size("lags", lags)
        if lags and not self.conditional:
            raise ValueError(
                "lags= needs a module to read them, as in Normal(mean=nn.Linear(2, 1))."
            )
        if lags and emissions.takes_gaps:
            raise ValueError(
                "With lags, each step is a covariate of the next, so none can be missing."
            )
        if stationary and (self.moves.conditional or not self._has_one_limit()):
            raise ValueError("initial='stationary' needs fixed transitions with only one limit.")

    @torch.no_grad()
    def _has_one_limit(self) -> bool:
        matrix = self.moves.log_probs().exp()
        rank = torch.linalg.matrix_rank(
            matrix - torch.eye(self.n_states, device=self.device), atol=1e-13
        )
        return bool((rank >= self.n_states - 1).all() and not log_stationary(matrix).isnan().any())

    @property
    def n_states(self) -> int:
        return self.n_components

    @property
    def initial(self) -> Tensor:
        return self.log_initial().exp().to(self.dtype)

    @property
    def transition(self) -> Any:
        slot = self.moves.slots["probs"]
        return slot.module if getattr(slot, "keyword", None) == "transition" else self.moves.probs

    @property
    def transition_logits(self) -> Any:
        slot = self.moves.slots["probs"]
        return (
            slot.module
            if getattr(slot, "keyword", None) == "transition_logits"
            else self.transition.log()
        )

    def forward(self, x: Any, *, backend: str = "auto", **aligned: Any) -> Tensor:
        """The log-probability of each sequence times its weight, `(B, *batch_shape)`; or no B."""
        plain = not (
            self.batch_shape
            or self.lags
            or self.moves.conditional
            or any(name not in ("given", "lengths") for name in aligned)
        )
        if torch.compiler.is_compiling() and plain and isinstance(x, Tensor):
            return self._compiled(x, backend, **aligned)
        rows, layout = self.read(x, backend, **aligned)
        if rows.groups is None:
            scores = self.per_row(self.sequence_scores, rows)
        else:
            scores = self.per_row(self.log_density, rows)[self._starts(rows)[0]]
        if rows.weight is not None:
            weight = rows.weight[self._starts(rows)[0]]
            scores = scores.where(weight != 0, 0.0) * weight
        return layout.per_sequence(Model.present(self, scores, scores.shape[-1:]))

    def _compiled(self, x: Tensor, backend: str, given: Any = None, lengths: Any = None) -> Tensor:
        """The forward pass with no shape that depends on the data."""
        if lengths is not None and x.ndim == 3:
            real = (
                torch.arange(x.shape[1], device=x.device)
                < torch.as_tensor(lengths, device=x.device)[:, None]
            )
            x = x.where(real[..., None], x[:, :1])
            given = (
                given
                if given is None
                else given.where(real.view(real.shape + (1,) * (given.ndim - 2)), 0)
            )
        terms = self.log_initial(), self.moves.log_probs(), self.emissions(x, given=given)
        return functional.log_likelihood(*terms, lengths, backend=backend)

    def filter(self, x: Any, *, backend: str = "auto", **aligned: Any) -> Any:
        """Each state's probability given the steps so far, `(*steps, *batch_shape, K)`."""
        rows, layout = self.read(x, backend, **aligned)
        return self.present(self._infer(chains.filter, rows).exp(), layout)

    def posterior(self, x: Any, *, backend: str = "auto", **aligned: Any) -> Any:
        """Each state's probability given the whole sequence, `(*steps, *batch_shape, K)`."""
        rows, layout = self.read(x, backend, **aligned)
        return self.present(self._infer(chains.smooth, rows), layout)

    @torch.no_grad()
    def viterbi(self, x: Any, *, backend: str = "auto", **aligned: Any) -> Any:
        """The most probable path of states, `(*steps, *batch_shape)`."""
        rows, layout = self.read(x, backend, **aligned)
        return self.present(self._infer(chains.viterbi, rows), layout)

    predict = viterbi

    @torch.no_grad()
    def sample_states(
        self, x: Any, n: int = 1, *, seed: int | None = None, backend: str = "auto", **aligned: Any
    ) -> Any:
        """n paths from the posterior, `(*steps, *batch_shape, n)`."""
        (rows, layout), generator = self.read(x, backend, **aligned), self._generator(seed)

        def draw(chain: chains.Chain, plan: Plan) -> tuple[Tensor, Tensor]:
            totals, paths = chains.sample_paths(chain, plan, resolve_size("n", n), generator)
            return totals, paths.transpose(0, 1)

        return self.present(self._infer(draw, rows), layout)

    @torch.no_grad()
    def forecast(self, x: Any, steps: int = 1, *, future: Any = None, **aligned: Any) -> Mixture:
        """The distribution of each of the next steps, as a batch `(B, steps, *batch_shape)`.

        Its weights are the states' probabilities. One sequence has no B. If the transitions
        depend on covariates, `future` holds them, `(B, steps, ...)`.
        """
        if self.lags:
            raise self._lacks("a forecast in closed form with lags; draw paths by sample(after=x)")
        (rows, layout), steps = self.read(x, "auto", **aligned), resolve_size("steps", steps)
        if (future is None) == self.moves.conditional:
            raise ValueError("future= holds covariates just when the transitions depend on them.")
        logs = self._last_filtered(rows)
        shape = (logs.shape[1],) * layout.several + (steps,)
        transitions = self.log_transitions(self._steps_given(future, shape, "future"))
        if self.moves.conditional:
            transitions = transitions.unflatten(1, (-1, steps))
        else:
            transitions = transitions.unsqueeze(1).expand(-1, -1, steps, -1, -1)
        ahead = [
            logs := log_sum_exp(logs.unsqueeze(-1) + matrix) for matrix in transitions.unbind(2)
        ]
        weights = torch.stack(ahead, 2).exp().movedim(0, 2).reshape(*shape, *self.batch_shape, -1)
        emissions = copy.deepcopy(self.emissions)
        for slot in emissions.find():
            slot.settle()
        return Mixture(emissions, weights=weights)

    @torch.no_grad()
    def sample(
        self,
        n: int | tuple[int, ...] = 1,
        *,
        given: Any = None,
        seed: int | None = None,
        after: Any = None,
        return_states: bool = False,
    ) -> Any:
        """A sequence of n steps, `(n, *batch_shape, D)`; or for a shape `(B, T)`, B of them.

        `given` is `(T, ...)` or `(B, T, ...)`. The draws continue the sequence `after`, which with
        covariates is a dict of `x` and `given`. Without it, lags start at 0.
        """
        shape = torch.Size(
            resolve_size("n", size) for size in (n if isinstance(n, Iterable) else (n,))
        )
        m, k, count, generator = (
            self.batch_shape.numel(),
            self.n_states,
            shape[:-1].numel(),
            self._generator(seed),
        )
        given = self._steps_given(given, shape, "given")
        check_fields(self, self.lags or given, None)
        past = torch.zeros(1, self.lags * self.n_features, device=self.device)
        logs, skipped = self.log_initial().reshape(m, 1, k), 0
        if after is not None:
            rows = self.read_batch(after)
            if (logs := self._last_filtered(rows)).shape[1] > 1:
                raise ValueError("after must be one sequence.")
            skipped = 1  # the path then starts at the last step that was seen
            if self.lags:
                past = torch.cat([rows.x[-1:], rows.given[-1:]], 1)[:, : past.shape[1]]  # type: ignore[index]
        draw = self._draw_in_turn if self.lags else self._draw_at_once
        x, states = draw(logs.expand(m, count, k), skipped, shape[-1], past, given, generator)
        x = x.to(self.dtype).reshape(*shape, *self.batch_shape, -1)
        return (x, states.reshape(x.shape[:-1])) if return_states else x

    def _draw_at_once(
        self, logs: Tensor, skipped: int, length: int, _: Tensor, given: Any, generator: Any
    ) -> tuple[Tensor, Tensor]:
        """The paths are the posterior's when nothing is observed."""
        (m, count, k), transitions = logs.shape, self.log_transitions(given)
        offsets = torch.arange(count + 1, device="cpu") * (skipped + length)
        if varies := chains.BY_STEP * self.moves.conditional:
            transitions = transitions.unflatten(1, (count, length))
            transitions = torch.cat([transitions[:, :, :skipped], transitions], 2).flatten(1, 2)
        chain = chains.Chain(
            logs.new_zeros(m, k, int(offsets[-1])), logs, transitions, offsets, varies
        )
        paths = chains.sample_paths(chain, Plan(), 1, generator)[1].view(m, count, -1)
        states = paths[..., skipped:].reshape(m, -1).T
        index = (states + k * torch.arange(m, device=self.device)).flatten()
        given = None if given is None else given.repeat_interleave(m, 0)
        return self.emissions.generate(index, generator, given), states

    def _draw_in_turn(
        self, logs: Tensor, skipped: int, length: int, past: Tensor, given: Any, generator: Any
    ) -> tuple[Tensor, Tensor]:
        (m, count, k), d = logs.shape, self.n_features
        models, past = torch.arange(m, device=self.device).repeat(count), past.expand(m * count, -1)
        probs, draws, path = logs.transpose(0, 1).reshape(-1, 1, k).exp(), [], []
        for t in range(length):
            others = (
                []
                if given is None
                else [given.reshape(count, length, -1)[:, t].repeat_interleave(m, 0)]
            )
            own = torch.cat([past, *others], 1)
            if t or skipped:
                probs = probs @ self.moves.raws_at(models, own)["probs"].softmax(-1)
            path.append(torch.multinomial(probs[:, 0], 1, generator=generator))
            draws.append(self.emissions.generate(models * k + path[-1][:, 0], generator, own))
            past = torch.cat([draws[-1], past[:, :-d]], 1)
            probs = torch.nn.functional.one_hot(path[-1], k).double()
        x, states = (
            torch.stack(parts).unflatten(1, (count, m)).transpose(0, 1) for parts in (draws, path)
        )
        return x, states

    def draw_like(self, rows: Rows, count: int, generator: Any) -> tuple[Tensor, Tensor | None]:
        """Sequences of the same lengths, starts and covariates, `count` times; their `given`."""
        logs, width = (
            self.log_initial().view(1, 1, -1).expand(1, count, -1),
            self.lags * self.n_features,
        )
        draw, drawn, pasts = self._draw_in_turn if self.lags else self._draw_at_once, [], []
        for start, stop in pairwise(rows.offsets().tolist()):
            own: Any = None if rows.given is None else rows.given[start:stop]
            past, own = (own[:1, :width], own[:, width:]) if self.lags else (own, own)
            given = (
                None
                if own is None or not own.numel()
                else own.repeat(count, *(1,) * (own.ndim - 1))
            )
            drawn.append(
                draw(logs, 0, stop - start, past, given, generator)[0].reshape(
                    count, stop - start, -1
                )
            )
            if self.lags:
                whole = torch.cat(
                    [past.view(1, self.lags, -1).flip(1).expand(count, -1, -1), drawn[-1]], 1
                )
                pasts.append(self.intake(whole)[0].given.view(count, stop - start, -1))
        given = (
            None if rows.given is None else rows.given.repeat(count, *(1,) * (rows.given.ndim - 1))
        )
        if given is not None and self.lags:
            given[:, :width] = torch.cat(pasts, 1).flatten(0, 1)
        return torch.cat(drawn, 1).flatten(0, 1), given

    def to_torch(self, given: Any = None) -> Any:
        raise self._lacks("a torch distribution, whose events have one size; export .emissions")

    # Data in, results out.

    def is_one_batch(self, data: Any) -> bool:
        return is_listed(data, self.n_features) or hasattr(data, "shape")

    def intake(self, x: Any, **aligned: Any) -> tuple[Batch, Layout]:
        return sequences_of(self.n_features, self.lags, x, **aligned)

    def present(self, result: Tensor, row_shape: Layout) -> Any:
        return row_shape.restore(super().present(result, result.shape[-1:]))

    def _steps_given(self, given: Any, shape: tuple[int, ...], name: str) -> Tensor | None:
        """Covariates of steps still to come, `(T, ...)` or `(*shape, ...)`, one for each."""
        if given is None:
            return None
        given = as_tensor(by_name(given, self._column_names, "given"), name).to(self.device)
        if given.shape[: len(shape)] != shape or (
            given.ndim == 2 and len(shape) == 2 and len(given) == shape[1]
        ):
            if given.shape[:1] != shape[-1:]:
                raise ValueError(
                    f"{name} has shape {tuple(given.shape)}, for {tuple(shape)} steps."
                )
            given = given.expand(*shape[:-1], *given.shape)
        return given.flatten(0, len(shape) - 1)

    def _infer(self, function: Callable[[chains.Chain, Plan], Any], rows: Rows) -> Tensor:
        """The second result of a function whose first, the log-likelihood, must be finite."""
        if rows.groups is not None:
            return grouped.per_row(self, lambda one, own: one._infer(function, own), rows)
        before = Tally()

        def of_chunk(chunk: Rows) -> Tensor:
            totals, result, *_ = function(self.chain(chunk), chunk.plan)
            if not all_finite(totals) and not totals.isfinite().all():
                row = int(self.impossible(chunk).byte().argmax())
                raise ValueError(
                    f"{before.name(row, chunk.step).capitalize()}, {chunk.x[row, :8].tolist()}, "
                    "holds NaN or inf, or has probability 0 after the steps before it, so its "
                    "states have no posterior. Drop or mend it; for NaN, pass missing=True."
                )
            before.sequences += totals.shape[1]
            return self._unflatten(result)

        return self.per_row(of_chunk, rows)

    def _last_filtered(self, rows: Rows) -> Tensor:
        """`(M, S, K)`."""
        logs = self._infer(chains.filter, rows)[..., (rows.offsets()[1:] - 1).to(self.device)]
        return logs.reshape(-1, *logs.shape[-2:]).mT.double()

    def extra_repr(self) -> str:
        return (
            f"n_states={self.n_states}"
            + f", lags={self.lags}" * bool(self.lags)
            + ", stationary" * (self.entry is None)
        )
