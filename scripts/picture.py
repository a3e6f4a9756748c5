"""Draw the README's picture: python scripts/picture.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchem as te
from torchem import plot

torch.manual_seed(0)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 2.8), width_ratios=[2, 3], layout="tight")

angle = 3 * torch.pi * torch.rand(2000).sqrt()
x = angle[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + 0.5 * torch.randn(2000, 2)
te.em(gmm := te.GaussianMixture(10, 2), x)
plot.density(gmm, x, left).set(title="A Gaussian mixture")

truth = te.HMM(te.Poisson(rate=[[3.0], [10.0], [22.0]]), transition=0.94 * torch.eye(3) + 0.02)
counts = truth.sample(300)
te.em(hmm := te.HMM(te.Poisson(), 3), counts)
plot.states(hmm, counts, right)
right.set(title="A Poisson HMM")

figure.savefig(Path(__file__).parents[1] / "docs/fits.png", dpi=90)
