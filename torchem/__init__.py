"""Maximum likelihood and EM for PyTorch."""

import importlib

from . import functional
from .composites import HMM, Censored, GaussianMixture, LogNormal, Mixture, Product, Transformed
from .families import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Dirichlet,
    Exponential,
    Family,
    Gamma,
    Geometric,
    Laplace,
    Multinomial,
    NegativeBinomial,
    Normal,
    PointMass,
    Poisson,
    StudentT,
    Uniform,
    VonMises,
    VonMisesFisher,
    Weibull,
    from_torch,
)
from .fitting import (
    Fit,
    FitWarning,
    GEMTrainer,
    OnlineEM,
    Options,
    Progress,
    Repair,
    em,
    free_energy,
    mle,
    q_function,
)
from .layers import MixtureHead, MixturePrior
from .model import Model
from .parameters import Constraint, Positive, Slot
from .priors import NormalInverseWishart, Shrinkage
from .statistics import Statistics

__all__ = [
    "HMM",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Censored",
    "Constraint",
    "Dirichlet",
    "Exponential",
    "Family",
    "Fit",
    "FitWarning",
    "GEMTrainer",
    "Gamma",
    "GaussianMixture",
    "Geometric",
    "Laplace",
    "LogNormal",
    "Mixture",
    "MixtureHead",
    "MixturePrior",
    "Model",
    "Multinomial",
    "NegativeBinomial",
    "Normal",
    "NormalInverseWishart",
    "OnlineEM",
    "Options",
    "PointMass",
    "Poisson",
    "Positive",
    "Product",
    "Progress",
    "Repair",
    "Shrinkage",
    "Slot",
    "Statistics",
    "StudentT",
    "Transformed",
    "Uniform",
    "VonMises",
    "VonMisesFisher",
    "Weibull",
    "em",
    "free_energy",
    "from_torch",
    "functional",
    "mle",
    "q_function",
]


def __getattr__(name: str) -> object:
    """Modules that need an optional library load on first use."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
