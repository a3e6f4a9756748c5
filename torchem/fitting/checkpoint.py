"""A fit's whole state in one file, from which it goes on as if it had never stopped."""

import os
import time
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._stored import from_format_1
from .identity import data_digest, settings_of, tensors_of, values_of
from .options import Options
from .problem import Problem, Step

__all__ = ["VERSION", "Checkpoint"]

VERSION = 2
# Format 1 let NumPy's numbers through.
_NUMPY_SCALARS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
]


def _plain(value: Any) -> Any:
    """Without NumPy's types, which `weights_only=True` refuses."""
    if isinstance(value, np.ndarray | np.generic):
        return torch.tensor(value, device="cpu") if value.ndim else value.item()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) in (dict, Counter):
        return type(value)({_plain(key): _plain(one) for key, one in value.items()})
    return value


class Checkpoint:
    """Only the first rank touches the file. `saved` is what it held, if it was there."""

    def __init__(self, problem: Problem, method: str, options: Options) -> None:
        self.path, self.seconds = Path(options.checkpoint or ""), options.checkpoint_seconds
        self.problem, self.ranks = problem, problem.data.ranks
        self.identity, self.values = settings_of(problem, method, options), values_of(problem)
        self.written, problem.tracked = time.monotonic(), {}
        with self.ranks.together():
            saved = self._read() if self.ranks.leads else None
        self.saved: Any = self.ranks.gather(saved)[0]
        if self.saved is None:
            # A stream may drop or augment rows at random, and then only its size is known.
            digest = self._data_digest()
            self.data = digest if problem.is_in_memory or digest == self._data_digest() else None
            return
        self._refuse_other_settings()
        self.values, self.data = self.saved["values"], self.saved["data"]
        if self.data is not None and self.data != self._data_digest():
            raise self._refusal("is of another fit: the data has changed")

    def _data_digest(self) -> int:
        with torch.random.fork_rng(devices=[]), self.ranks.together():  # a loader may shuffle
            own = data_digest(self.problem.rows_as_given())
        return sum(self.ranks.gather(own)) % 2**64

    def _read(self) -> Any:
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load checks no sums
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
            with torch.serialization.safe_globals(_NUMPY_SCALARS):
                saved = torch.load(self.path, "cpu", weights_only=True)
            version = saved["torchem_checkpoint"]
        except Exception as error:
            raise self._refusal(
                f"is damaged, or is no torchem checkpoint ({type(error).__name__})"
            ) from error
        if version > VERSION:
            raise self._refusal(f"has format {version}, which needs a newer torchem")
        return from_format_1(saved) if version == 1 else saved

    def _refuse_other_settings(self) -> None:
        for name, theirs in self.saved["identity"].items():
            if theirs != (own := self.identity[name]):
                raise self._refusal(f"is of another fit: its {name} is {theirs}, not {own}")
        # A model that the fit has already moved, or that was loaded from it, may go on.
        now, saved = tensors_of(self.problem.module).items(), self.saved["module"]
        if self.saved["values"] is None or all(t.cpu().equal(saved[k].to(t.dtype)) for k, t in now):
            return
        for path, own in self.values.items():
            if own not in ("fitted", self.saved["values"].get(path)):
                raise self._refusal(f"is of another fit: it was given another value of {path}")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {str(self.path)!r} {reason}. Move it away to start afresh."
        )

    def restore_values(self) -> None:
        problem, saved = self.problem, self.saved
        for name, tensor in tensors_of(problem.module).items():
            tensor.copy_(saved["module"][name])
        problem.data.spread = saved["spread"].to(problem.data.spread)
        problem.state = saved["state"]

    def refuse_other_objective(self, step: Step) -> None:
        """`step` is the first, which only evaluates the restored values."""
        problem, prior = self.problem, self.saved["log_prior"]
        slack = 1e-5, 1e-6 * problem.data.n
        if prior is not None and not torch.allclose(self._log_prior(), prior, 1e-6, 1e-6, True):
            raise self._refusal("is of another fit: the priors have changed")
        # An epoch's objective is not that of its last values.
        if not (problem.draws or step.objective.cpu().allclose(self.saved["history"][-1], *slack)):
            raise self._refusal("is of another fit: the model, the data or the priors have changed")

    def restore_random_state(self) -> None:
        states = self.saved["generators"]
        for generator, state in zip(self._generators(), states[self.ranks.rank % len(states)]):
            if self.problem.draws:
                generator.set_state(state)

    def _log_prior(self) -> torch.Tensor:
        return self.problem.model.prior_at(self.problem.data.spread).cpu()

    def _generators(self) -> list[torch.Generator]:
        """The fit's own, and the global ones that loaders and dropout draw from."""
        device = self.problem.model.device
        on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        return [self.problem.generator, torch.default_generator, *on_device]

    def write(self, history: list[torch.Tensor], finished: bool = False) -> None:
        if not self.ranks.any(finished or time.monotonic() - self.written >= self.seconds):
            return
        generators, problem = (
            self.ranks.gather([one.get_state() for one in self._generators()]),
            self.problem,
        )
        with self.ranks.together():
            if self.ranks.leads:
                contents = {
                    "torchem_checkpoint": VERSION,
                    "identity": self.identity,
                    "data": self.data,
                    "values": self.values,
                    "log_prior": self._log_prior(),
                    "module": problem.module.state_dict(),
                    "history": torch.stack(history),
                    "spread": problem.data.spread,
                    "state": {name: one.state_dict() for name, one in problem.tracked.items()},
                    "generators": generators,
                }
                partial = self.path.with_name(self.path.name + ".partial")
                with partial.open("wb") as file:
                    torch.save(_plain(contents), file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self.path)
        self.written = time.monotonic()
