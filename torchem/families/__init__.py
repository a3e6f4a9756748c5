"""The distributions at the leaves of a model."""

from .base import Family
from .bernoulli import Bernoulli, Binomial, Multinomial
from .categorical import Categorical
from .directional import VonMises, VonMisesFisher
from .dirichlet import Beta, Dirichlet
from .fixed import PointMass, Uniform
from .gamma import Exponential, Gamma, Weibull
from .laplace import Laplace
from .normal import Normal
from .overdispersed import Geometric, NegativeBinomial
from .poisson import Poisson
from .student import StudentT
from .wrapped import from_torch

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Dirichlet",
    "Exponential",
    "Family",
    "Gamma",
    "Geometric",
    "Laplace",
    "Multinomial",
    "NegativeBinomial",
    "Normal",
    "PointMass",
    "Poisson",
    "StudentT",
    "Uniform",
    "VonMises",
    "VonMisesFisher",
    "Weibull",
    "from_torch",
]
