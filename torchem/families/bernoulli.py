"""Counts of successes: in one trial, in several, and among several outcomes."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from typing_extensions import Unpack

from ..data import Rows
from ..draws import binomial_draws, draw_like
from ..hooks import Seen
from ..kernels import ENTRY_CHUNKS, entry_scores, largest_count, row_sums
from ..numerics import all_finite
from ..parameters import (
    LONGEST_LOG_STEP,
    Information,
    OfLogits,
    Probability,
    Simplex,
    Slot,
    as_value,
)
from ..special import beta_tails, log_factorial
from .arguments import Argument, Common, Reading, resolve_size
from .columnwise import Columnwise, is_count
from .exponential import ExponentialFamily

__all__ = ["Bernoulli", "Binomial", "Multinomial"]


class Bernoulli(ExponentialFamily):
    """Independent features that are each 1 with probability p, and otherwise 0.

    log p(x) = Σⱼ xⱼ log pⱼ + (1 - xⱼ) log(1 - pⱼ)

    `probs` or `logits` is `(*batch_shape, n_features)`.

    >>> Bernoulli(probs=0.25)([1, 0, 2]).exp().detach()
    tensor([0.2500, 0.7500, 0.0000])
    """

    closed_form, conjugate, discrete, n_terms = ("probs",), "probs", True, 2
    support = "0 and 1: threshold that column"
    torch_class: ClassVar[Any] = torch.distributions.Bernoulli
    probs, logits = Reading(), Reading("probs")

    def __init__(self, *, probs: Any = None, logits: Any = None, **common: Unpack[Common]) -> None:
        super().__init__(common, Argument(Probability(), {"probs": probs, "logits": logits}))

    def trials(self, like: Tensor) -> Any:
        return 1.0

    def supports(self, x: Tensor) -> Tensor:
        return torch.addcmul(x, x, x, value=-1).logical_not()

    def terms(self, x: Tensor) -> list[Tensor]:
        return [x, self.trials(x) - x]

    def natural(self, probs: Tensor) -> tuple[list[Tensor], Tensor]:
        return [logsigmoid(probs), logsigmoid(-probs)], torch.zeros_like(probs)

    def log_pdf(self, x: Tensor, probs: Tensor) -> Tensor:
        return logsigmoid((2 * x - 1) * probs)

    def _decodes(self, rows: Rows) -> bool:
        return self.suits_entries(rows) and not rows.x.requires_grad

    def plain_width(self, rows: Rows) -> float:
        return super().plain_width(rows) / (ENTRY_CHUNKS if self._decodes(rows) else 1)

    def plain_density(self, rows: Rows) -> Tensor:
        """With logits for each row, only the outcome that happened needs its logarithm."""

        def exact(x: Tensor, logits: Tensor) -> Tensor:
            return self.summed(self.screen(x.double(), False), {"probs": logits.double()})

        if self._decodes(rows):
            return entry_scores(exact, rows.x, self.raws(rows.given, dtype=torch.float32)["probs"])
        return (
            Columnwise.plain_density(self, rows)
            if self.conditional
            else super().plain_density(rows)
        )

    def fused_width(self, rows: Rows) -> float:
        """A fit's rows have been checked, so `compact` mostly leaves them as they are."""
        as_they_are = rows.memo is not None and not self.integrates(rows)
        return super().fused_width(rows) / (4 if as_they_are else 1)

    def compact(self, coefficients: list[Tensor], partition: Tensor) -> tuple[list[Tensor], Tensor]:
        successes, failures = coefficients
        if not all_finite(failures):
            return coefficients, partition
        return [successes - failures], -self.trials(failures) * failures

    def complete(self, count: Tensor, totals: Tensor, eps: float) -> Tensor:
        if totals.shape[-2] == 2:
            return totals
        # Rounded up, because a difference cannot show that there were no failures at all.
        trials = (self.trials(count) * count).unsqueeze(-2)
        return torch.cat([totals, (trials - totals).maximum(eps * trials)], -2)

    def expected(self, probs: Tensor) -> Tensor:
        return self.trials(probs) * probs.sigmoid()

    def expected_terms(self, probs: Tensor) -> list[Tensor]:
        return [self.expected(probs), self.expected(-probs)]

    def curvatures(self, probs: Tensor) -> dict[str, Tensor]:
        return {"probs": self.expected(probs) * (-probs).sigmoid()}

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        return {"probs": means[0].log() - means[1].log()}

    def pseudo_statistics(self, counts: Tensor, rate: Any) -> tuple[Tensor, list[Tensor]]:
        return counts.sum(-1) / self.trials(counts), list(counts.unbind(-1))

    def tails(self, x: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        left = self.trials(x) - x
        upper, lower = beta_tails(x + 1, left.clamp_min(1), probs.clamp(-700, 700))
        return lower.where(left > 0, 0.0), upper.where(left > 0, -torch.inf)

    def for_draws(self, probs: Tensor) -> dict[str, Tensor]:
        return {"p": probs.sigmoid()}

    def simulate(self, generator: torch.Generator | None, p: Tensor) -> Tensor:
        return draw_like("uniform", p, generator).lt_(p)


class Binomial(Bernoulli):
    """Independent counts of successes in `total_count` trials, which is one number or one a column.

    Where the trials differ between rows, fit a `Multinomial` to (successes, failures).

    >>> round(Binomial(total_count=10**7, probs=0.001)(1e4).item(), 5)
    -5.52362
    """

    support, torch_class = "counts from 0 to total_count", torch.distributions.Binomial
    plain_density, plain_width = ExponentialFamily.plain_density, ExponentialFamily.plain_width
    fused_width, draws_by_table = ExponentialFamily.fused_width, True
    log_pdf = ExponentialFamily.log_pdf  # type: ignore[assignment]

    def __init__(
        self, *, total_count: Any, probs: Any = None, logits: Any = None, **common: Unpack[Common]
    ) -> None:
        trials: Any = as_value(total_count, "total_count")
        if trials.ndim > 1 or not (is_count(trials) & (trials > 0)).all():
            raise ValueError("total_count must be a positive integer, or one for each column.")
        if trials.numel() > 1:
            common["n_features"] = resolve_size("n_features", common.get("n_features"), len(trials))
        super().__init__(probs=probs, logits=logits, **common)
        self.total_count = trials.long().squeeze().tolist()

    def trials(self, like: Tensor) -> Any:
        total = self.total_count
        return like.new_tensor(total) if isinstance(total, list) else float(total)

    def supports(self, x: Tensor) -> Tensor:
        return is_count(x) & (x <= self.trials(x))

    def log_base(self, x: Tensor) -> Tensor:
        x = x.double()
        n = self.trials(x) + x.new_zeros(1)
        # A table also holds the counts that only other columns reach.
        return log_factorial(n) - log_factorial(x) - log_factorial((n - x).clamp_min(0))

    def simulate(self, generator: torch.Generator | None, p: Tensor) -> Tensor:
        return binomial_draws(self.trials(p) + torch.zeros_like(p), p, generator)

    def torch_arguments(self, probs: Tensor) -> dict[str, Any]:
        return {"total_count": self.trials(probs), "probs": probs.sigmoid()}

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        super().narrow(columns, known)
        if isinstance(self.total_count, list):
            self.total_count = [self.total_count[column] for column in columns]


class Multinomial(ExponentialFamily):
    """Counts of `n_features` outcomes in each row's own number of trials.

    `probs` or `logits` is `(*batch_shape, n_features)`. `total_count` is the number of trials in
    a draw, and in one row of an `anchored` prior; it does not restrict the data.

    >>> round(Multinomial(probs=[0.5, 0.25, 0.25])([2, 1, 0]).exp().item(), 4)
    0.1875
    """

    closed_form, conjugate, joint, support = ("probs",), "probs", True, "rows of counts"
    torch_class = torch.distributions.Multinomial
    probs, logits = Reading(), Reading("probs")

    def __init__(
        self,
        *,
        total_count: int = 1,
        probs: Any = None,
        logits: Any = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(common, Argument(Simplex(), {"probs": probs, "logits": logits}))
        self.total_count = resolve_size("total_count", total_count)

    def supports_entries(self, x: Tensor) -> Tensor:
        return is_count(x)

    def supports(self, x: Tensor) -> Tensor:
        if largest_count(x) < torch.inf:
            return x.new_ones(len(x), 1, dtype=torch.bool)
        return is_count(x).all(-1, keepdim=True)

    def row_base(self, x: Tensor) -> Tensor:
        return log_factorial(row_sums(Tensor.double, x)) - row_sums(log_factorial, x)

    def natural(self, probs: Tensor) -> tuple[list[Tensor], Tensor]:
        return [probs.log_softmax(-1)], torch.zeros_like(probs[..., :1])

    def expected(self, probs: Tensor) -> Tensor:
        return self.total_count * probs.softmax(-1)

    def _rounding(self, coefficients: list[Tensor], raws: dict[str, Tensor]) -> None:
        return None  # the parameters do not show how large the counts are

    @property
    def measures_information(self) -> bool:
        return True

    def curvatures(self, probs: Tensor) -> dict[str, Tensor]:
        return {"probs": 2 * probs.softmax(-1) * (1 - probs.softmax(-1))}

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        assert seen is not None
        trials = seen.shares * seen.rows.x.nansum(-1, dtype=torch.float64)
        if self.has_modules:
            return super().information(count, Seen(seen.rows, trials, seen.memo))
        slot = self.slots["probs"]
        return {slot: OfLogits(trials.sum(-1, True) * slot(), LONGEST_LOG_STEP)}

    def solve(
        self, means: list[Tensor], held: dict[str, Tensor], spread: Tensor
    ) -> dict[str, Tensor]:
        total = means[0].sum(-1, True)
        return {"probs": (means[0] / total).log().where(total > 0, self.slots["probs"].read())}

    def pseudo_statistics(self, counts: Tensor, rate: Any) -> tuple[Tensor, list[Tensor]]:
        return counts.sum(-1, True), [counts]

    def for_draws(self, probs: Tensor) -> dict[str, Tensor]:
        shares = probs.softmax(-1)
        return {
            "of_rest": (shares / shares.flip(-1).cumsum(-1).flip(-1)).nan_to_num(0.0).clamp_max(1)
        }

    def simulate(self, generator: torch.Generator | None, of_rest: Tensor) -> Tensor:
        draws, left = torch.empty_like(of_rest), torch.full_like(of_rest[:, 0], self.total_count)
        for column in range(self.n_features - 1):
            draws[:, column] = binomial_draws(left, of_rest[:, column], generator)
            left = left - draws[:, column]
        draws[:, -1] = left
        return draws

    def torch_arguments(self, probs: Tensor) -> dict[str, Any]:
        return {"total_count": self.total_count, "probs": probs.softmax(-1)}

    def embed(self, x: Tensor) -> Tensor:
        return (x / x.sum(-1, True)).sqrt()
