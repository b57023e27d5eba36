"""The ranks of one engine, on one machine."""

import os
import socket
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_TIMEOUT = timedelta(minutes=30)  # ranks can finish loading a large model this far apart


class Group:
    def __init__(self, rank: int, size: int, rendezvous: Path, device: torch.device) -> None:
        self.size = size
        if size == 1:
            return
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=dist.FileStore(str(rendezvous), size),
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
        )

    def largest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks. It travels between hosts, so no GPU waits."""
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()

    def close(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()
