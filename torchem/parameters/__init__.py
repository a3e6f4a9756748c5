"""Parameters that an M-step and an optimizer share."""

from .constraints import Constraint, PositiveDefinite, Probability, Rate, Simplex, Variances
from .information import LONGEST_LOG_STEP, Diagonal, Information, OfLogits, OfMean, OfWhitener
from .slot import Device, Placement, Slot, as_value

__all__ = [
    "LONGEST_LOG_STEP",
    "Constraint",
    "Device",
    "Diagonal",
    "Information",
    "OfLogits",
    "OfMean",
    "OfWhitener",
    "Placement",
    "PositiveDefinite",
    "Probability",
    "Rate",
    "Simplex",
    "Slot",
    "Variances",
    "as_value",
]
