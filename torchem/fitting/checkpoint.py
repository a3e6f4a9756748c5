"""A fit's whole state in one file, from which it goes on as if it had never stopped."""

import os
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from .loop import Snapshot
from .problem import Problem

__all__ = ["VERSION", "Checkpoint"]

VERSION = 1


def _identity(problem: Problem, method: str) -> dict[str, Any]:
    shapes = {name: list(value.shape) for name, value in problem.module.state_dict().items()}
    return {"method": method, "number of rows": problem.data.n_weighted, "model": shapes}


class Checkpoint:
    """Only the first rank touches the file. `saved` is what it held, if it was there."""

    def __init__(self, path: Any, seconds: float, problem: Problem, method: str) -> None:
        self.path, self.seconds, self.problem = Path(path), seconds, problem
        self.identity, self.ranks = _identity(problem, method), problem.data.ranks
        self.written, problem.tracked = time.monotonic(), {}
        with self.ranks.together():
            saved = self._read() if self.ranks.leads else None
        self.saved: Any = self.ranks.gather(saved)[0]

    def _read(self) -> Any:
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:  # torch.load checks no sums
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
            saved = torch.load(self.path, "cpu", weights_only=True)
            version = saved["torchem_checkpoint"]
        except Exception as error:
            raise self._refusal(
                f"is damaged, or is no torchem checkpoint ({type(error).__name__})"
            ) from error
        if version > VERSION:
            raise self._refusal(f"has format {version}, which needs a newer torchem")
        for name, own in self.identity.items():
            if saved["identity"][name] != own:
                raise self._refusal(
                    f"is of another fit: its {name} is {saved['identity'][name]}, not {own}"
                )
        return saved

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {str(self.path)!r} {reason}. Move it away to start afresh."
        )

    def restore_values(self) -> None:
        problem, saved = self.problem, self.saved
        self._before = Snapshot(problem.module)
        for name, tensor in problem.module.state_dict().items():
            tensor.copy_(saved["module"][name])
        problem.data.spread = saved["spread"].to(problem.data.spread)
        problem.state = saved["state"]

    def restore_chance(self, step: Any) -> None:
        """After the first step, which only measures where the fit stands."""
        last = self.saved["history"][-1]
        if step.monotone and not torch.allclose(
            step.objective.cpu(), last, rtol=1e-5, atol=1e-6 * self.problem.data.n
        ):
            self._before.restore()
            raise self._refusal("is of another fit: the data or the priors have changed")
        states = self.saved["generators"]
        for generator, state in zip(self._generators(), states[self.ranks.rank % len(states)]):
            if self.problem.draws:
                generator.set_state(state)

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
                    "module": problem.module.state_dict(),
                    "history": torch.stack(history),
                    "spread": problem.data.spread,
                    "state": {name: one.state_dict() for name, one in problem.tracked.items()},
                    "generators": generators,
                }
                partial = self.path.with_name(self.path.name + ".partial")
                with partial.open("wb") as file:
                    torch.save(contents, file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self.path)
        self.written = time.monotonic()
