"""The other ranks, as a learner sees them."""

from typing import TypeVar

from marl.data.batch import Array

T = TypeVar("T")


class Communicator:
    """A job with one rank. With more, every rank must make the same calls in the same order."""

    rank = 0
    size = 1
    local_rank = 0
    writes = True
    """Whether this rank keeps a run folder. The other ranks of its machine read its pool."""

    def all_reduce_sum(self, values: Array) -> Array:
        """The sum over ranks. May overwrite its argument."""
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [value]

    def share(self, count: int) -> range:
        """This rank's part of `range(count)`."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def command(self, target: int) -> None:
        """Have the ranks that this one started train up to `target` steps too."""

    def close(self) -> None:
        """Let go of the other ranks."""
