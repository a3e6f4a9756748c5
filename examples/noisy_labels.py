"""Train on digits with 40% wrong labels, told apart each epoch by a mixture of the losses."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn

import torchem as te

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200)
args = parser.parse_args()

torch.manual_seed(0)
images, digits = map(torch.tensor, load_digits(return_X_y=True))
(x, x_test), (y, y_test) = (
    t[torch.randperm(len(t), generator=torch.Generator().manual_seed(0))].split(1200)
    for t in (images.float() / 16, digits)
)
wrong = torch.rand(len(y)) < 0.4
noisy = (y + wrong * torch.randint(1, 10, y.shape)) % 10


def train(filters: bool) -> tuple[float, torch.Tensor]:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer, clean = torch.optim.Adam(net.parameters(), 1e-3), torch.ones(len(x))
    for epoch in range(args.epochs):
        for rows in torch.randperm(len(x)).split(64):
            losses = nn.functional.cross_entropy(net(x[rows]), noisy[rows], reduction="none")
            optimizer.zero_grad()
            (losses * clean[rows]).mean().backward()
            optimizer.step()
        if filters and epoch >= 9:  # a network learns the true labels first
            with torch.no_grad():
                losses = nn.functional.cross_entropy(net(x), noisy, reduction="none")
                gmm = te.GaussianMixture(2, 1)
                te.em(gmm, losses, accelerate=False, max_iter=10, tol=0)
                clean = gmm.posterior(losses)[:, gmm.means.argmin()]
    return (net(x_test).argmax(1) == y_test).float().mean().item(), clean


(ours, clean), (baseline, _) = train(True), train(False)
print(f"Test accuracy: {ours:.3f} (trusting every label: {baseline:.3f})")
print(f"AUROC for the wrong labels: {roc_auc_score(wrong, -clean):.3f}")
