"""Fit a Gaussian mixture to 8 x 8 patches of scikit-learn's two photographs.

Then look at the curves: tensorboard --logdir runs
"""

import argparse
import time

import numpy as np
import torch
from sklearn.datasets import load_sample_images

import torchem as te

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--patches", type=int, default=300_000)
parser.add_argument("--components", type=int, default=16)
parser.add_argument("--log-dir", default="runs/quickstart")
args = parser.parse_args()

torch.manual_seed(0)
grey = torch.tensor(np.stack(load_sample_images().images)).float().mean(-1)
grey = (grey + torch.rand_like(grey)) / 256  # noise turns pixel levels into a density
# Whole strips are held out, so that no test patch shares a pixel with a training patch.
strips = grey.unfold(2, 64, 64).movedim(2, 0)
held_out = torch.arange(len(strips)) % 5 == 2


def patches(images: torch.Tensor) -> torch.Tensor:
    rows = images.unfold(-2, 8, 1).unfold(-2, 8, 1).reshape(-1, 64)
    return rows[torch.randperm(len(rows))[: args.patches]]


train, test = patches(strips[~held_out]), patches(strips[held_out])

gmm = te.GaussianMixture(args.components, 64)
begin = time.perf_counter()
fit = te.em(gmm, train, log_dir=args.log_dir)
seconds = time.perf_counter() - begin
print(f"{len(train):,} patches: {fit.status} after {fit.n_iter} iterations and {seconds:.1f} s")

normal = te.Normal(n_features=64)
te.em(normal, train)
ours, baseline = gmm(test).mean(), normal(test).mean()
print(f"Held-out log-likelihood a patch: {ours:.1f} (one normal: {baseline:.1f})")
print(f"Curves: tensorboard --logdir {args.log_dir}")
