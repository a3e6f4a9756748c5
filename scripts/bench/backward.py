"""The forward and backward pass beside `torch.distributions.MixtureSameFamily`."""

import torch
from torch import distributions

from . import datasets
from .iteration import Case, shared_start
from .libraries import model_of
from .timing import fastest, isolated

CASES = [Case(8192, 64, 64, "diag", 20), Case(8192, 32, 16, "full", 8)]


def measure(ours: bool, case: Case, data: str) -> tuple[float, float]:
    """Gradients reach the rows too, as under an encoder."""
    x = torch.from_numpy(datasets.make(data, *case[:3]))
    model = model_of(shared_start(x, case), case.kind)
    full = case.kind == "full"
    scale = torch.linalg.cholesky(model.covariances) if full else model.covariances.sqrt()
    logits, means, scale = (
        t.detach().requires_grad_() for t in (model.weights.log(), model.means, scale)
    )
    x.requires_grad_()

    def theirs(x: torch.Tensor) -> torch.Tensor:
        if full:
            parts = distributions.MultivariateNormal(means, scale_tril=scale)
        else:
            parts = distributions.Independent(distributions.Normal(means, scale), 1)
        mixing = distributions.Categorical(logits=logits)
        return distributions.MixtureSameFamily(mixing, parts).log_prob(x)

    distributions.Distribution.set_default_validate_args(False)
    log_prob = model if ours else theirs
    return fastest(lambda: log_prob(x).mean().backward()), log_prob(x).mean().item()


def report() -> None:
    rows = [(case, data) for case in CASES for data in datasets.KINDS]
    ours = isolated(measure, [(True, *row) for row in rows], peer=False)
    theirs = isolated(measure, [(False, *row) for row in rows], peer=True)
    print("| Case | Data | torchem | MixtureSameFamily | Ratio | Target | Log-likelihoods |")
    print("| --- " * 7 + "|")
    for (case, data), (a, score), (b, their_score) in zip(rows, ours, theirs):
        print(
            f"| {case} | {data} | {a * 1e3:.3g} ms | {b * 1e3:.3g} ms | {b / a:.1f}x "
            f"| {case.target}x | {score:.4f}, {their_score:.4f} |"
        )
