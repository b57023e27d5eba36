"""How much a rank can remember, and who holds what. No tensors."""

from typing import NamedTuple


class Capacity(NamedTuple):
    slots: int  # sequences, each with its recurrent state
    pages: int  # of the KV cache


class Pool:
    """Hands out the numbers below `size`, most recently returned first."""

    def __init__(self, size: int) -> None:
        self._free = list(reversed(range(size)))

    def __len__(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, numbers: list[int]) -> None:
        self._free.extend(reversed(numbers))
