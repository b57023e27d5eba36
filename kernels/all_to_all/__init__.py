"""One-sided dispatch and combine, between ranks that can write to each other's memory.

Each row of each rank has a cell of its own in every mailbox, so senders never contend and no row is
counted out. A rank writes its cells at its peers, all meet, and each then reads its own mailbox.
A mailbox is free again after the next meeting, which its reader joins only when it has finished.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bringup.kernels.formats import fp8

OPERATIONS = ("dispatch", "combine")
_ALIGNMENT = 128


class Sizes(NamedTuple):
    rows: int  # the most that one rank sends at once
    ranks: int
    slots: int  # on each rank
    top_k: int
    hidden: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def mailbox_bytes(self) -> int:
        return sum(_padded_bytes(*part) for part in _parts(self))


class Mailbox(NamedTuple):
    """Each part is [rows, ranks, width]. In a dispatch, it is read as [ranks x widest, width].

    A sender's cells then lie together. Apart, a row's routes would fill only part of a memory
    sector, and the GPU would have to read the rest.
    """

    values: Tensor
    codes: Tensor  # with `scales`, the FP8 form, which travels in place of `values`
    scales: Tensor
    slots: Tensor
    weights: Tensor
    results: Tensor
    flags: Tensor  # one row: how many meetings each rank has come to

    @classmethod
    def within(cls, memory: Tensor, sizes: Sizes) -> "Mailbox":
        """memory: [sizes.mailbox_bytes] uint8, zeroed before any rank uses it."""
        parts = _parts(sizes)
        pieces = memory.split([_padded_bytes(*part) for part in parts])
        return cls(
            *(
                piece.view(dtype)[: math.prod(shape)].view(shape)
                for piece, (shape, dtype) in zip(pieces, parts, strict=True)
            )
        )


class Link(NamedTuple):
    """One rank's end."""

    sizes: Sizes
    mailbox: Mailbox
    peers: Mailbox  # each [ranks] int64: the address of that part at each peer
    places: Tensor  # [ranks] int64: which of the senders this rank is to each peer
    sent: Tensor  # [rows, ranks] fp32, 1 where the latest dispatch sent the row
    clock: Tensor  # int64: meetings so far, and the nanoseconds that one may last
    missing: Tensor  # [ranks] int32 on the host: 1 + the operation that a rank did not come to

    @classmethod
    def between(
        cls, sizes: Sizes, own: Mailbox, peers: Sequence[tuple[Mailbox, int]], seconds: float
    ) -> "Link":
        """peers: each rank's mailbox, and this rank's place among its senders."""
        device = own.flags.device
        addresses = [[part.data_ptr() for part in box] for box, _ in peers]
        return cls(
            sizes,
            own,
            Mailbox(*(torch.tensor(each, device=device) for each in zip(*addresses, strict=True))),
            torch.tensor([place for _, place in peers], device=device),
            torch.zeros(sizes.rows, sizes.ranks, device=device),
            torch.tensor([0, int(seconds * 1e9)], device=device),
            torch.zeros(sizes.ranks, dtype=torch.int32, device="cpu", pin_memory=own.flags.is_cuda),
        )

    def check(self) -> None:
        """Call it before trusting a step's results: a meeting that times out lets them through."""
        if any(missing := self.missing.tolist()):
            late = ", ".join(f"rank {rank}" for rank, code in enumerate(missing) if code)
            raise TimeoutError(f"{late} did not come to the {OPERATIONS[max(missing) - 1]}")


def _parts(sizes: Sizes) -> list[tuple[tuple[int, ...], torch.dtype]]:
    widths = (
        (sizes.hidden, sizes.dtype),
        (sizes.hidden, torch.float8_e4m3fn),
        (-(-sizes.hidden // fp8.BLOCK), torch.float32),
        (sizes.top_k, torch.int32),
        (sizes.top_k, torch.float32),
        (sizes.hidden, sizes.dtype),
    )
    rows = [((sizes.rows, sizes.ranks, width), dtype) for width, dtype in widths]
    return [*rows, ((1, sizes.ranks, 1), torch.int64)]


def _padded_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
