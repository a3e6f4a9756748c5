"""The Numba backend: tensors in, compiled passes over threads, tensors out."""

from .affine import project, weighted_sums
from .precision import statistics
from .results import log_sum, nearest, normalize, posterior, scores
from .sums import gradients

__all__ = [
    "gradients",
    "log_sum",
    "nearest",
    "normalize",
    "posterior",
    "project",
    "scores",
    "statistics",
    "weighted_sums",
]
