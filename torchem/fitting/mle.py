"""Maximum likelihood by gradients."""

from typing import Any

from ..model import Model
from .driver import check_model, fit
from .methods import natural_gradient, with_optimizer
from .optimizers import OptimizerLike, Stepper
from .options import Options
from .result import Fit

__all__ = ["mle"]


def mle(model: Model, data: Any, optimizer: OptimizerLike = None, **options: Any) -> Fit:
    """Fit a model in place by gradient ascent on the log-likelihood of all the data.

    The default is L-BFGS preconditioned by the Fisher information, which needs no tuning and
    never lowers the likelihood. `optimizer` is a `torch.optim` optimizer, or a function that makes
    one from parameters; its loss is the mean negative log-likelihood. The other keywords are those
    of `Options`.

    >>> import torchem as te
    >>> normal = te.Normal(mean=0.0, covariance=1.0)
    >>> mle(normal, [1.0, 2.0, 6.0]).converged, round(normal.mean.item(), 3)
    (True, 3.0)
    """
    check_model(model)
    if optimizer is None:
        return fit(model, data, Options(**options), natural_gradient([]))
    stepper = Stepper(optimizer, [slot.raw for slot in model.find() if not slot.frozen])
    return fit(model, data, Options(**options), with_optimizer(stepper, [], safeguard=False))
