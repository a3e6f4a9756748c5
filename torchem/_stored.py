"""Migrations of what earlier releases stored."""

from typing import Any

import torch

__all__ = ["from_format_1", "predictor_from_0_2_4"]

# Format 1 named a method by its function. `mle` and `GEMTrainer` shared two of those.
_METHODS = {
    "plain_em": "textbook EM",
    "accelerated_em": "accelerated EM",
    "ascent": "natural gradient",
    "by_optimizer": "optimizer",
    "whole_batches": "whole batches",
    "_by_epochs": "epochs",
}


def from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint in format 2. What format 1 did not record of its fit is None."""
    state, identity = dict(saved["state"]), saved["identity"]
    if "ascent" in state:
        own, newton = state["ascent"]["own"], state["ascent"]["newton"]
        renamed = {"safe": "m_step", "length": "step_length"}
        state["ascent"] = {renamed.get(name, name): value for name, value in own.items()} | newton
        state["ascent"]["hidden"] = torch.zeros_like(own["gain"])
    stopping = dict(state["stopping"])
    never = torch.zeros_like(stopping["settled"])
    stopping |= {"stalled": never, "restarted_at": never.long()}
    stopping["restarted_from"] = never.double() - torch.inf
    if identity["method"] == "ascent":  # nothing had confirmed that it converged
        stopping["settled"] = never.clone()
    return saved | {
        "identity": identity | {"method": _METHODS[identity["method"]]},
        "state": state | {"stopping": stopping},
        "data": None,
        "values": None,
        "log_prior": None,
    }


def predictor_from_0_2_4(predictor: Any, stacked: type) -> None:
    """It listed its weights once, and kept the start only of a linear layer's."""
    state = vars(predictor)
    state["_weights"], linear = state.pop("weights"), state.pop("linear")
    state["_is_repeated"] = any(weight.batch_shape for weight in state["_weights"].values())
    if linear and state["_is_repeated"]:
        predictor.module.__class__ = stacked
    for weight in state["_weights"].values() if not linear and predictor._restarts else ():
        weight.remember(weight.read().detach().cpu())
