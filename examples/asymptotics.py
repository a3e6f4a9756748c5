"""The theory of maximum likelihood, seen in thousands of fits of a gamma distribution at once."""

import argparse

import matplotlib.pyplot as plt
import torch

import torchem as te

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fits", type=int, default=8000)
parser.add_argument("--figure", default="asymptotics.png")
args = parser.parse_args()

torch.manual_seed(0)
SHAPE, SIZES = 3.0, (10, 30, 100, 300)
truth = te.Gamma(concentration=SHAPE, rate=2.0, dtype=torch.float64)
errors, bounds, coverage, size = [], [], [], []
for n in SIZES:
    x, groups = truth.sample(args.fits * n), torch.arange(args.fits).repeat_interleave(n)
    model = te.Gamma(batch_shape=args.fits)
    te.em(model, x, groups=groups)
    inference = te.infer(model, x, groups=groups)
    low, high = inference.intervals()["concentration"]
    null = te.Gamma(concentration=SHAPE, batch_shape=args.fits).freeze("concentration")
    test = te.likelihood_ratio_test(null, model, x, groups=groups)
    errors.append(inference.estimates["concentration"][:, 0] - SHAPE)
    bounds.append(te.cramer_rao_bound(truth, x[:n])[0, 0].item())
    coverage.append(((low < SHAPE) & (high > SHAPE)).double().mean().item())
    size.append((test.p_value < 0.05).double().mean().item())
    print(
        f"n = {n}: bias {errors[-1].mean():.3f}, variance {errors[-1].var() / bounds[-1]:.2f} "
        f"times the bound, coverage {coverage[-1]:.1%}, size {size[-1]:.1%}"
    )

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.6), layout="tight")
left.loglog(SIZES, [error.square().mean() for error in errors], "o-", label="mean squared error")
left.loglog(SIZES, bounds, "k--", label="Cramér-Rao bound")
left.set(xlabel="n", title="The estimate converges, at the bound")
grid = torch.linspace(-4, 4, 81)
middle.hist(errors[-1] / bounds[-1] ** 0.5, grid[::2], density=True, label=f"n = {SIZES[-1]}")
middle.plot(grid, torch.distributions.Normal(0, 1).log_prob(grid).exp(), "k--", label="normal")
middle.set(xlabel="error, in standard errors", title="It becomes normal")
right.semilogx(SIZES, [1 - share for share in coverage], "o-", label="95% intervals that miss")
right.semilogx(SIZES, size, "o-", label="true nulls that are rejected")
right.axhline(0.05, color="k", linestyle="--")
right.set(xlabel="n", ylim=(0, 0.1), title="Intervals and tests keep their promise")
for ax in (left, middle, right):
    ax.legend()
figure.savefig(args.figure, dpi=90)
