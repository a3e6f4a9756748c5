"""The processes that share a fit. With no group, every call is the identity."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from .statistics import all_reduce

__all__ = ["Ranks", "Recurring"]

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    group: Any = None

    def __post_init__(self) -> None:
        if self.group is not None and not isinstance(self.group, distributed.ProcessGroup):
            raise TypeError(
                f"process_group must be one such as dist.group.WORLD, not {self.group!r}."
            )

    def __deepcopy__(self, memo: Any) -> "Ranks":
        return self

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def total(self, tree: T) -> T:
        """The sum of nested tuples of tensors and statistics."""
        return tree if self.group is None else all_reduce(tree, self.group)

    def gather(self, value: T) -> list[T]:
        """Each rank's value, which is small and on the host."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.group.size()
        distributed.all_gather_object(values, value, self.group)
        return values

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def share(self, module: nn.Module) -> None:
        """Give every rank the first one's values."""
        for tensor in () if self.group is None else (*module.parameters(), *module.buffers()):
            distributed.broadcast(
                tensor.detach(), distributed.get_global_rank(self.group, 0), self.group
            )

    def raise_any(self, error: Exception | None) -> None:
        messages = self.gather(error and f"{type(error).__name__}: {error}")
        if error is not None:
            raise error
        for rank, message in enumerate(messages):
            if message:
                raise ValueError(f"Rank {rank} failed with {message}")

    @contextmanager
    def together(self, active: bool = True) -> Iterator[None]:
        """An error on one rank is raised on all, so that none waits for it."""
        if self.group is None or not active:
            yield
            return
        try:
            yield
        except Exception as error:
            self.raise_any(error)
        self.raise_any(None)

    def in_step(self, batches: Iterable[T]) -> Iterator[T]:
        """Batches that every rank must have as many of."""
        remaining = iter(batches)
        while True:
            with self.together():
                batch = next(remaining, None)
            if len(set(self.gather(batch is None))) > 1:
                raise ValueError(
                    "The ranks have different numbers of batches. Use a DistributedSampler."
                )
            if batch is None:
                return
            yield batch


@dataclass
class Recurring:
    """A sum of one form that is taken again and again, by one all-reduce each time.

    The last sum gives the ranks a common origin, and gives one that fails something to send.
    """

    ranks: Ranks
    origins: list[torch.Tensor] = field(default_factory=list)
    last: Any = None

    def __call__(self, compute: Callable[[], Any]) -> Any:
        if self.ranks.group is None:
            return compute()
        failure = None
        with self.ranks.together(self.last is None):
            try:
                tree = compute()
            except Exception as error:
                if self.last is None:
                    raise
                failure, tree = error, self.last
        flag = tree[0].new_full((), failure is not None)
        self.last, failed = all_reduce((tree, flag), self.ranks.group, self.origins)
        if failed:
            self.ranks.raise_any(failure)
        return self.last
