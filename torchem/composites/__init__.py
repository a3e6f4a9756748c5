"""Models made of models. They have no M-step: they hand their parts weighted rows."""

from .censored import Censored
from .gaussian_mixture import GaussianMixture
from .hmm import HMM
from .mixture import Mixture
from .product import Product
from .transformed import LogNormal, Transformed

__all__ = ["HMM", "Censored", "GaussianMixture", "LogNormal", "Mixture", "Product", "Transformed"]
