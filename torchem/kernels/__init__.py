"""Kernels replace tensor functions, never models or M-steps."""

from . import plain
from .chunks import chunk_size
from .dispatch import Plan, select
from .fused import Fused
from .gaussians import Gaussians

__all__ = ["Fused", "Gaussians", "Plan", "chunk_size", "plain", "select"]
