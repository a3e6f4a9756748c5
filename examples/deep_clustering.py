"""Cluster digits with an autoencoder and a Gaussian mixture, trained together by GEM."""

import argparse
import copy
import warnings

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from torch import nn

import torchem as te

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=5)
parser.add_argument("--epochs", type=int, default=50, help="of the second stage")
parser.add_argument("--log-dir")
args = parser.parse_args()
warnings.simplefilter("ignore", te.FitWarning)

images, digits = load_digits(return_X_y=True)
x, CODE, BATCH = torch.tensor(images / 16).float(), 5, 256
neighbours = torch.cdist(x, x).topk(11, largest=False).indices


class Reconstruction(nn.Module):
    """Of an image a short random walk away, so that the codes drop what varies within a style."""

    def __init__(self) -> None:
        super().__init__()
        self.decoder = nn.Sequential(nn.Linear(CODE, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, codes: torch.Tensor, batch: dict) -> torch.Tensor:
        rows = batch["row"]
        for _ in range(12):
            rows = neighbours[rows, torch.randint(11, rows.shape)]
        return 30 * (self.decoder(codes) - x[rows]).square().sum(1)


def train_alone(encoder: nn.Module, loss: nn.Module, epochs: int) -> None:
    optimizer = torch.optim.Adam([*encoder.parameters(), *loss.parameters()], 3e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).tensor_split(len(x) // BATCH):
            optimizer.zero_grad()
            loss(encoder(x[rows]), {"row": rows}).mean().backward()
            optimizer.step()


scores = {"scikit-learn on PCA": [], "two stages": [], "GEM": []}
for seed in range(args.seeds):
    torch.manual_seed(seed)
    labels = [GaussianMixture(10, random_state=seed).fit_predict(PCA(10).fit_transform(images))]
    hidden = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU()
    encoder, loss = nn.Sequential(nn.Dropout(0.2), *hidden, nn.Linear(128, CODE)), Reconstruction()
    train_alone(encoder, loss, args.epochs * 8 // 5)

    alone = copy.deepcopy(encoder)  # trained as long as the joint one, and clustered afterwards
    train_alone(alone, copy.deepcopy(loss), args.epochs)
    gmm, codes = te.GaussianMixture(10, CODE), alone.eval()(x).detach()
    te.em(gmm, codes)
    labels.append(gmm.predict(codes))

    gmm, log_dir = te.GaussianMixture(10, CODE), args.log_dir and f"{args.log_dir}/{seed}"
    trainer = te.GEMTrainer(gmm, lambda p: torch.optim.Adam(p, 3e-3), encoder=encoder, loss=loss)
    data = {"x": x, "row": torch.arange(len(x))}
    trainer.fit(data, epochs=args.epochs, batch_size=BATCH, log_dir=log_dir, progress=False)
    labels.append(gmm.predict(trainer.encode(x)))
    for found, own in zip(labels, scores.values()):
        own.append(adjusted_rand_score(digits, found))

for name, own in scores.items():
    print(f"Mean adjusted Rand index, {name}: {np.mean(own):.3f}")
