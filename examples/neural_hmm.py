"""Read digits line by line with an HMM whose emissions are networks of the two lines before."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchem as te

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=60)
args = parser.parse_args()

torch.manual_seed(0)
ink = torch.tensor(load_digits().images > 7).float()[torch.randperm(1797)]
# Two blank lines come first, so that with lags every real line is scored.
train, validation, test = nn.functional.pad(ink, (0, 0, 2, 0)).split([1200, 197, 400])

net = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 8))
neural = te.HMM(te.Bernoulli(logits=net), 6, lags=2)
trainer = te.GEMTrainer(neural, lambda p: torch.optim.Adam(p, 1e-2))
trainer.fit(train, epochs=args.epochs, batch_size=100, validation=validation)

plain = te.HMM(te.Bernoulli(n_features=8), 6)
plain.set_prior("emissions.probs", torch.distributions.Beta(1.5, 1.5))
te.em(plain, train[:, 2:])
ours, baseline = neural(test).mean(), plain(test[:, 2:]).mean()
print(f"Test log-likelihood of a digit: {ours:.2f} (with fixed emissions: {baseline:.2f})")
