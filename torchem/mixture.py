"""Migrates the mixtures that 0.1.0 pickled whole, which name this module."""

from typing import Any, ClassVar

from torch import nn

from . import composites
from .families.categorical import Choice

__all__: list[str] = []


class Mixture(nn.Module):
    _becomes: ClassVar[Any] = composites.Mixture

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts, self.__class__ = state["_modules"], self._becomes
        parts["mixing"].__class__, parts["mixing"].n_features = Choice, 1
        added = {"n_labels": state["n_components"], "discrete": parts["components"].discrete}
        self.__setstate__(state | added)


class GaussianMixture(Mixture):
    _becomes = composites.GaussianMixture
