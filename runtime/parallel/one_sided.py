"""The exchange between GPUs that can write to each other's memory, as NVLink lets them."""

import ctypes
import itertools
import os

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

from bringup.kernels.all_to_all import Link, Mailbox, Sizes
from bringup.kernels.all_to_all.gpu import combine, dispatch
from bringup.kernels.batch import Batch
from bringup.kernels.linear import Rows
from bringup.kernels.route import Routes
from bringup.kernels.terms import Terms
from bringup.runtime import beacon
from bringup.runtime.eplb.placement import Placement
from bringup.runtime.parallel.exchange import Exchange

_NATIVE_ATOMIC_SUPPORTED = 3  # of cuDeviceGetP2PAttribute; PCIe links lack it


class OneSided(Exchange):
    name = "one-sided"

    def __init__(self, placement: Placement, rank: int, link: Link) -> None:
        super().__init__(placement, rank)
        self._link = link

    def dispatch(self, x: Rows, routes: Routes, batch: Batch) -> tuple[Rows, Routes]:
        beacon.enter("dispatch")
        arrived, routes = dispatch(x, routes, batch.widest, self._link)
        # The count of active experts reads the slots after later layers have used the mailbox.
        return arrived, routes._replace(slots=routes.slots.clone())

    def combine(self, results: Terms, batch: Batch) -> Terms:
        beacon.enter("combine")
        return combine(results, len(batch.slots), self._link)

    def check(self) -> None:
        self._link.check()


def are_linked(gpus: int) -> bool:
    """Whether each of the first GPUs can do atomic operations in the others' memory."""
    torch.cuda.init()
    ask, answer = ctypes.CDLL("libcuda.so.1").cuDeviceGetP2PAttribute, ctypes.c_int()
    return all(
        ask(ctypes.byref(answer), _NATIVE_ATOMIC_SUPPORTED, *pair) == 0 and answer.value
        for pair in itertools.permutations(range(gpus), 2)
    )


def connect(sizes: Sizes, seconds: float) -> Link:
    """Every rank of the process group calls this, on its own current device."""
    beacon.enter("mapping the peers' memory")
    device = torch.device("cuda", torch.cuda.current_device())
    # From a pool, ranks can pair up different buffers: pytorch/pytorch#190977.
    os.environ["TORCH_SYMMMEM_IMPLICIT_POOL"] = "0"
    memory = symmetric.empty(sizes.mailbox_bytes, dtype=torch.uint8, device=device).zero_()
    assert dist.group.WORLD
    handle, rank = symmetric.rendezvous(memory, dist.group.WORLD), dist.get_rank()
    buffers = (handle.get_buffer(peer, memory.shape, memory.dtype) for peer in range(sizes.ranks))
    peers = [(Mailbox.within(buffer, sizes), rank) for buffer in buffers]
    link = Link.between(sizes, Mailbox.within(memory, sizes), peers, seconds)
    torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1, device="cpu"))  # no rank writes before all have cleared
    return link
