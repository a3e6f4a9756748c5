"""How sure a fit is: information, intervals, tests and model selection."""

from .bootstrap import Bootstrap, bootstrap
from .errors import Inference, infer
from .information import cramer_rao_bound, fisher_information, parameter_names
from .selection import Selection, aic, bic, held_out_log_likelihood, icl, select
from .significance import Significance, likelihood_ratio_test, score_test, wald_test

__all__ = [
    "Bootstrap",
    "Inference",
    "Selection",
    "Significance",
    "aic",
    "bic",
    "bootstrap",
    "cramer_rao_bound",
    "fisher_information",
    "held_out_log_likelihood",
    "icl",
    "infer",
    "likelihood_ratio_test",
    "parameter_names",
    "score_test",
    "select",
    "wald_test",
]
