"""The ranks of one engine."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from bringup.runtime import beacon

# The engine's watchdog ends a stall much sooner, but lets a slow rank go on loading.
_TIMEOUT = timedelta(hours=3)


class Group:
    def __init__(self, rank: int, size: int, rendezvous: Path, nccl: bool, one_node: bool) -> None:
        self.size = size
        if size == 1:
            return
        if one_node:
            loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        beacon.enter("joining the other ranks")
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if nccl else "gloo",
            store=dist.FileStore(str(rendezvous), size),
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
        )

    def largest(self, operation: str, *values: int) -> list[int]:
        """Each value's maximum over the ranks. It travels between hosts, so no GPU waits."""
        beacon.enter(operation)
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()

    def background_sum(self) -> Callable[[Tensor], Tensor]:
        """A sum of host tensors over the ranks, on connections that another thread may use."""
        beacon.enter("opening a second group")
        group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        assert isinstance(group, dist.ProcessGroup)

        def total(values: Tensor) -> Tensor:
            dist.all_reduce(values, group=group)
            return values

        return total

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()
