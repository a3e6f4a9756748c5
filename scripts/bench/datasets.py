"""Seeded inputs, as float32 arrays."""

import math

import numpy as np

KINDS = ("separated", "overlapping", "real")
# The typical distance between two centres, in standard deviations.
_DISTANCES = {"separated": 20.0, "overlapping": 4.0}


def planted(
    n: int, d: int, k: int, distance: float, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Rows from k unit normals, and their labels."""
    rng = np.random.default_rng(seed)
    centres = rng.standard_normal((k, d), np.float32) * (distance / math.sqrt(2 * d))
    labels = rng.integers(k, size=n)
    return centres[labels] + rng.standard_normal((n, d), np.float32), labels


def patches(n: int, d: int, seed: int = 0) -> np.ndarray:
    """Dequantised grey patches of d pixels from scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(seed)
    height = max(h for h in range(1, math.isqrt(d) + 1) if d % h == 0)
    grey = np.stack(load_sample_images().images).mean(-1, dtype=np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(grey, (height, d // height), (1, 2))
    chosen = windows[tuple(rng.integers(size, size=n) for size in windows.shape[:3])]
    return (chosen.reshape(n, d) + rng.random((n, d), np.float32)) / 64


def make(kind: str, n: int, d: int, k: int) -> np.ndarray:
    return patches(n, d) if kind == "real" else planted(n, d, k, _DISTANCES[kind])[0]
