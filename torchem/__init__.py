"""Maximum likelihood and EM for PyTorch."""

from .families import Bernoulli, Categorical, Family, Normal, Poisson
from .fitting import (
    Fit,
    FitWarning,
    GEMTrainer,
    Options,
    Progress,
    Repair,
    em,
    free_energy,
    mle,
    q_function,
)
from .mixture import GaussianMixture, Mixture
from .model import Model
from .parameters import Constraint, Slot
from .statistics import Statistics

__all__ = [
    "Bernoulli",
    "Categorical",
    "Constraint",
    "Family",
    "Fit",
    "FitWarning",
    "GEMTrainer",
    "GaussianMixture",
    "Mixture",
    "Model",
    "Normal",
    "Options",
    "Poisson",
    "Progress",
    "Repair",
    "Slot",
    "Statistics",
    "em",
    "free_energy",
    "mle",
    "q_function",
]
