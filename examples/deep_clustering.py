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
parser.add_argument("--epochs", type=int, default=60, help="of each of the two stages")
parser.add_argument("--log-dir")
args = parser.parse_args()
warnings.simplefilter("ignore", te.FitWarning)

images, digits = load_digits(return_X_y=True)
x, CODE, BATCH = torch.tensor(images / 16).float(), 10, 256


class Reconstruction(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.decoder = nn.Sequential(nn.Linear(CODE, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, codes: torch.Tensor, batch: dict) -> torch.Tensor:
        return 10 * (self.decoder(codes) - batch["x"]).square().sum(1)


def pretrain(encoder: nn.Module, loss: nn.Module) -> None:
    optimizer = torch.optim.Adam([*encoder.parameters(), *loss.parameters()], 3e-3)
    for _ in range(args.epochs):
        for batch in x[torch.randperm(len(x))].tensor_split(len(x) // BATCH):
            optimizer.zero_grad()
            loss(encoder(batch), {"x": batch}).mean().backward()
            optimizer.step()


scores = {"scikit-learn on PCA": [], "two stages": [], "GEM": []}
for seed in range(args.seeds):
    torch.manual_seed(seed)
    labels = [GaussianMixture(10, random_state=seed).fit_predict(PCA(CODE).fit_transform(images))]
    encoder = nn.Sequential(nn.Dropout(0.2), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, CODE))
    loss = Reconstruction()
    pretrain(encoder, loss)

    alone = copy.deepcopy(encoder)  # trained as long as the joint one, and clustered afterwards
    pretrain(alone, copy.deepcopy(loss))
    gmm, codes = te.GaussianMixture(10, CODE), alone.eval()(x).detach()
    te.em(gmm, codes)
    labels.append(gmm.predict(codes))

    gmm = te.GaussianMixture(10, CODE)
    trainer = te.GEMTrainer(gmm, lambda p: torch.optim.Adam(p, 3e-3), encoder=encoder, loss=loss)
    trainer.fit(
        x, epochs=args.epochs, batch_size=BATCH, log_dir=args.log_dir and f"{args.log_dir}/{seed}"
    )
    labels.append(gmm.predict(trainer.encode(x)))
    for found, own in zip(labels, scores.values()):
        own.append(adjusted_rand_score(digits, found))

for name, own in scores.items():
    print(f"Mean adjusted Rand index, {name}: {np.mean(own):.3f}")
