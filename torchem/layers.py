"""Mixtures as parts of a network."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from .composites import GaussianMixture, Mixture
from .data import Rows
from .families import Normal
from .families.columnwise import Columnwise
from .families.covariance import LowRank
from .families.elliptical import Elliptical
from .kernels import head_scores
from .model import Model
from .numerics import all_finite, is_traced, log_sum_exp
from .parameters import Device, Predictor

__all__ = ["MixtureHead", "MixturePrior"]


class MixtureHead(Mixture):
    """A mixture density layer: its weights, and each unfrozen value, are linear in `given`.

    Values that the component was given start the biases. Tied and low-rank covariances stay the
    same for all rows. Run the trunk once, and pass its output.

    >>> head = MixtureHead(16, Normal(n_features=2, covariance_type="diag"), 5)
    >>> features, y = torch.randn(8, 16), torch.randn(8, 2)
    >>> head(y, given=features).shape, head.sample(3, given=features).shape
    (torch.Size([8]), torch.Size([3, 8, 2]))
    """

    def __init__(
        self,
        in_features: int,
        component: Model,
        n_components: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(component, Model) or component.batch_shape or component.conditional:
            raise TypeError(f"component must be one model of plain values, not {component!r}.")
        template, starts = copy.deepcopy(component).to(device, dtype), {}  # type: Model, dict[tuple[int, str], Tensor]
        place: Any = {"device": template.device, "dtype": template.dtype}
        for index, family in enumerate(template.families()):
            if not isinstance(family, Columnwise | Elliptical):
                raise TypeError(f"{type(family).__name__} does not take a value for each row.")
            for name, slot in family.slots.items():
                if (
                    slot.frozen
                    or slot.tied
                    or isinstance(slot.constraint, type(LowRank.constraint))
                ):
                    continue
                if not slot.is_placeholder or slot.around:
                    starts[index, name] = slot.raw.detach().flatten()
                layer = nn.Linear(in_features, slot.raw.numel(), **place)
                family.slots[name] = Predictor(
                    layer,
                    f"raw_{name}",
                    True,
                    slot.constraint,
                    torch.Size(),
                    slot.event_shape,
                    slot.placement,
                )
        for module in template.modules():
            if isinstance(module, Model):
                module.conditional = any(family.has_modules for family in module.families())
        super().__init__(
            template, n_components, logits=nn.Linear(in_features, n_components, **place)
        )
        families = list(self.components.families())
        for (index, name), start in starts.items():
            families[index].slots[name].module.bias.detach().add_(start)
        for predictor in self._all_predictors():
            predictor.exact = False

    def log_density(self, rows: Rows) -> Tensor:
        normal, x = self.components, rows.x
        if self.batch_shape or type(normal) is not Normal or rows.labels is not None or is_traced():
            return super().log_density(rows)
        slots = self.mixing.slots["probs"], normal.location, normal.scatter
        diagonal = (
            all(isinstance(slot, Predictor) and slot.linear for slot in slots)
            and slots[2].event_shape == x.shape[1:]
        )
        if not diagonal or normal.missing or rows.plan.gaps or not len(x):
            return super().log_density(rows)
        slope = torch.cat([slot.module.weight.flatten(0, -2) for slot in slots])
        intercept = torch.cat([slot.module.bias.flatten() for slot in slots])
        x, given = (
            x.to(torch.promote_types(x.dtype, torch.float32)),
            slots[0].inputs(rows.given, slope.dtype),
        )
        scores = head_scores(x, given, slope, intercept, rows.plan)
        overflowed = scores.is_cpu and not all_finite(scores)
        return super().log_density(rows) if overflowed else scores

    def width(self, rows: Rows) -> float:
        return super().width(rows) / 64  # autograd keeps every chunk's temporaries anyway


class MixturePrior(GaussianMixture):
    """A Gaussian mixture over a VAE's codes, whose posteriors are diagonal normals q.

    E_q[log p(z)] has no closed form. Both calls use its tightest bound that treats the component
    as independent of z, which is exact for one component, and as the variances go to 0.

    >>> prior = MixturePrior(1, 2, means=[[0.0, 0.0]], covariances=1.0)
    >>> prior.kl_divergence(torch.ones(2), torch.ones(2)).item()
    1.0
    """

    def _joint(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Any]:
        (rows, shape), normal, d = self.read(mean, "auto"), self.components, self.n_features
        if variance.shape != mean.shape:
            raise ValueError(
                f"variance has shape {tuple(variance.shape)}, but mean {tuple(mean.shape)}."
            )
        precisions = normal.structure.precisions(normal.scatter.read(), d)
        blur = precisions.expand(*precisions.shape[:-1], d) @ variance.reshape(-1, d).double().T
        return self.per_row(self.joint, rows) - blur / 2, shape

    def expected_log_prob(self, mean: Tensor, variance: Tensor) -> Tensor:
        """A lower bound on E_q[log p(z)] for each row: log Σₖ weights[k] exp E_q[log pₖ(z)]."""
        joint, shape = self._joint(mean, variance)
        return self.present(log_sum_exp(joint), shape)

    def kl_divergence(self, mean: Tensor, variance: Tensor) -> Tensor:
        """An upper bound on KL(q ‖ p) for each row, so that the ELBO stays a bound."""
        joint, shape = self._joint(mean, variance)
        entropy = (
            variance.reshape(-1, self.n_features).double().log() + math.log(2 * math.pi * math.e)
        ).sum(-1) / 2
        return self.present(-log_sum_exp(joint) - entropy, shape)
