"""The tokens of one step, as the kernels see them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

CHUNK = 64  # the most rows of a prompt that one program works on


@dataclass(frozen=True)
class Batch:
    """One row a token. Decoding sequences come first, then each prompt's run of rows.

    All tensors are int32 and may be padded, so that a CUDA graph can serve any batch that fits.
    """

    slots: Tensor  # [rows] which sequence, by its slot in the caches; -1 in padding
    positions: Tensor  # [rows] in the sequence
    ages: Tensor  # [decodes] steps since the row's prompt ended; -1 where it is not decoding
    spans: Tensor  # [prompts, 4] slot, first row, length, first chunk; length 0 in padding
    chunks: Tensor  # [chunks, 4] slot, first row, length, first position; length 0 in padding
    pages: Tensor  # [slots, pages a sequence] the KV pages that each sequence holds
    widest: int  # the most rows that any rank has in this step; all ranks must agree on it


class Run(NamedTuple):
    slot: int
    rows: slice
    position: int  # of the first row


def runs(batch: Batch) -> list[Run]:
    """Each sequence's rows, read back to the host for the torch references."""
    slots, positions = batch.slots.tolist(), batch.positions.tolist()
    extents = [(row, 1) for row, age in enumerate(batch.ages.tolist()) if age >= 0]
    extents += [(row, length) for _, row, length, _ in batch.spans.tolist() if length]
    return [Run(slots[row], slice(row, row + length), positions[row]) for row, length in extents]
