"""Spot digits that a classifier never saw, by class-conditional Gaussians on its features."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchem as te

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

torch.manual_seed(0)
images, digits = map(torch.tensor, load_digits(return_X_y=True))
x, KNOWN = images.float() / 16, 6
train = (torch.rand(len(x)) < 0.6) & (digits < KNOWN)
loader = DataLoader(TensorDataset(x[train], digits[train]), 64, shuffle=True)

trunk, head = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), nn.Linear(64, KNOWN)
optimizer = torch.optim.Adam([*trunk.parameters(), *head.parameters()], 3e-3)
for _ in range(args.epochs):
    for batch, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(trunk(batch)), labels).backward()
        optimizer.step()


class Features:
    """Any object whose iteration starts again is a stream; no feature is stored."""

    def __iter__(self):
        return ({"x": trunk(batch), "labels": labels} for batch, labels in loader)


classes = te.GaussianMixture(KNOWN, 64).set_prior("covariances", te.Shrinkage())
te.em(classes, Features())

with torch.no_grad():
    features, unseen = trunk(x[~train]), digits[~train] >= KNOWN
    ours = roc_auc_score(unseen, classes.components.mahalanobis(features).amin(1))
    baseline = roc_auc_score(unseen, -head(features).softmax(1).amax(1))
print(f"AUROC for unseen digits: {ours:.3f} (the classifier's confidence: {baseline:.3f})")
