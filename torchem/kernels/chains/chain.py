"""The arguments and results of inference on Markov chains."""

from typing import NamedTuple

from torch import Tensor

__all__ = ["BY_SEQUENCE", "BY_STEP", "FIXED", "Chain", "Smoothed"]

FIXED, BY_SEQUENCE, BY_STEP = range(3)


class Chain(NamedTuple):
    """M models of K states on S sequences, whose n steps lie end to end. Logs, of any scale.

    Attributes:
        scores: each state's log-density at each step, `(M, K, n)`.
        initial: `(M, S, K)`, in float64.
        transitions: from row to column, `(M, 1 or S or n, K, K)` by `varies`, in float64. A step's
            matrix leads into it.
        offsets: where each sequence starts, and then n: `(S + 1,)` on the host.
    """

    scores: Tensor
    initial: Tensor
    transitions: Tensor
    offsets: Tensor
    varies: int = FIXED


class Smoothed(NamedTuple):
    """The log-likelihoods `(M, S)`, and their weighted total's gradients: expected counts.

    `states` has the shape of the scores, and `pairs` that of the transitions.
    """

    log_likelihood: Tensor
    states: Tensor
    pairs: Tensor
