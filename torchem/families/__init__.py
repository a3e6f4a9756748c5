"""The distributions at the leaves of a model."""

from .base import Family
from .bernoulli import Bernoulli
from .categorical import Categorical
from .normal import Normal
from .poisson import Poisson

__all__ = ["Bernoulli", "Categorical", "Family", "Normal", "Poisson"]
