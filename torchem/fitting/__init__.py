"""EM, gradient ascent and both at once, on one loop."""

from .em import em
from .gem import GEMTrainer
from .mle import mle
from .objectives import free_energy, q_function
from .online import OnlineEM
from .options import Options
from .result import Fit, FitWarning, Progress, Repair

__all__ = [
    "Fit",
    "FitWarning",
    "GEMTrainer",
    "OnlineEM",
    "Options",
    "Progress",
    "Repair",
    "em",
    "free_energy",
    "mle",
    "q_function",
]
