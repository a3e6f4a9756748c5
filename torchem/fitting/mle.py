"""Maximum likelihood by gradients."""

from functools import partial
from typing import Any

from ..model import Model
from .driver import check_model, fit
from .methods import ascent, by_optimizer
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
        return fit(model, data, Options(**options), partial(ascent, closed=[]), searches=True)
    stepper = Stepper(optimizer, [slot.raw for slot in model.find() if not slot.frozen])
    method = partial(by_optimizer, stepper=stepper, closed=[], safeguard=False)
    return fit(model, data, Options(**options), method, searches=False, widens=False)
