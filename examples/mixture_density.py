"""Infer the bottom half of a digit from its top, which has many answers, by a density network."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from torch import nn

import torchem as te

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200)
args = parser.parse_args()

torch.manual_seed(0)
images = torch.tensor(load_digits().data / 16).float()[torch.randperm(1797)]
# The top three lines of pixels are seen, and the main two components of the bottom half are sought.
bottoms = PCA(2).fit(images[:1100, 32:]).transform(images[:, 32:])
train, validation, test = (
    {"x": y, "given": top}
    for y, top in zip(
        torch.tensor(bottoms).float().split([1100, 297, 400]),
        images[:, :24].split([1100, 297, 400]),
    )
)


def held_out(n_components: int) -> float:
    trunk = nn.Sequential(
        nn.Linear(24, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 32), nn.GELU()
    )
    head = te.MixtureHead(32, te.Normal(n_features=2, covariance_type="diag"), n_components)
    trainer = te.GEMTrainer(
        head, lambda p: torch.optim.Adam(p, 3e-3), encoder=trunk, encodes="given"
    )
    trainer.fit(train, epochs=args.epochs, batch_size=128, validation=validation, patience=20)
    return head(test["x"], given=trainer.encode(test["given"])).mean().item()


print(f"Test log-likelihood: {held_out(8):.3f} (one normal: {held_out(1):.3f})")
