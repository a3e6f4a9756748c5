"""What is amiss at the end of a fit, and the one warning that says so."""

import warnings

from ..hooks import Finding
from .limits import Runaway, runaways
from .options import Options
from .problem import Problem
from .result import FitWarning, Repair, Status

__all__ = ["repairs_of", "warn"]

_ADVICE = {
    "max_iter": "The fit reached max_iter before it converged; call it again to continue.",
    "decreased": "The objective fell, so rounding limits this fit; try float64.",
    "stalled": "No step gains, though the gradient shows that this is no maximum. If the model is "
    "float32, call model.double(); or centre and scale the columns.",
    "diverged": "The objective stopped being finite, and the model keeps its last finite "
    "iteration; lower the learning rate.",
}


def repairs_of(problem: Problem, unfinished: int = 0) -> tuple[Repair, ...]:
    """`unfinished` is the number of iterations of a fit that ran out of them."""
    paths = {slot: path for path, slot in problem.model.named_slots().items()}
    findings: list[Finding | Runaway] = [
        *problem.model.diagnose(problem.count, problem.data),
        *runaways(problem, min(unfinished // 10, 100)),
    ]
    return tuple(
        Repair(one.kind, paths[one.slot], tuple(map(tuple, one.where.nonzero().tolist())))
        for one in findings
        if one.where.any()
    )


def warn(status: Status, repairs: tuple[Repair, ...], options: Options) -> None:
    expected = status == "max_iter" and (options.tol == 0 or options.max_iter == 0)
    notes = [*([] if expected or status not in _ADVICE else [_ADVICE[status]]), *map(str, repairs)]
    if notes:
        warnings.warn(" ".join(notes), FitWarning, stacklevel=4)
