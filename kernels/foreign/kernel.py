"""What tuning needs of an engine's expert kernel, and the inputs that both engines give theirs."""

from typing import Any, NamedTuple, Protocol

import torch
import triton.language as tl
from torch import Tensor

from bringup.kernels.route import Routes
from bringup.kernels.table import Settings, Space

# The values that vLLM's own tuner tries.
SPACE: Space = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}


class Blocks(NamedTuple):
    routes: Tensor | None  # by slot, each slot's padded to whole blocks; None is one in a block
    slots: Tensor  # of each block
    length: Tensor  # [1] of the blocks in use


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor | None


class Gemm(NamedTuple):
    x: Operand  # [tokens, K], or for the down projection [tokens * top_k, K]
    weight: Operand  # [slots, N, K]
    out: Tensor  # [tokens, top_k, N]
    is_down: bool


class Kernel(Protocol):
    space: Space

    def file(self) -> str:
        """Where the engine looks for this shard's settings, in a folder of tuned files."""

    def default(self, tokens: int) -> Settings:
        """What the engine uses when it has no file."""

    def align(self, slots: Tensor, block_m: int) -> Blocks:
        """As the engine groups routes. slots: [tokens, top_k], -1 for another GPU's."""

    def multiply(self, gemm: Gemm, routes: Routes, blocks: Blocks, settings: Settings) -> None: ...


def sort_routes(slots: Tensor, block_m: int, room: int, keep_foreign: bool) -> Blocks:
    """In buffers for `room` routes, since their length decides the grid."""
    owners, order = slots.flatten().sort(stable=True)
    if not keep_foreign:
        owners, order = owners[owners >= 0], order[owners >= 0]
    asked, counts = owners.unique_consecutive(return_counts=True)
    blocks = (counts + block_m - 1) // block_m
    padding = blocks * block_m - counts
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
    routes = slots.new_full((room,), slots.numel())
    routes[torch.arange(len(order), device=slots.device) + shifts] = order.int()
    used, block_slots = int(blocks.sum()), slots.new_full((-(-room // block_m),), -1)
    block_slots[:used] = asked.repeat_interleave(blocks)
    return Blocks(routes, block_slots, slots.new_full((1,), used * block_m))


def shared_arguments(gemm: Gemm, routes: Routes, blocks: Blocks) -> dict[str, Any]:
    """SGLang's launcher descends from vLLM's, and keeps these names."""
    return {
        "A": gemm.x.values,
        "B": gemm.weight.values,
        "C": gemm.out,
        "A_scale": gemm.x.scales,
        "B_scale": gemm.weight.scales,
        "sorted_token_ids": blocks.routes,
        "expert_ids": blocks.slots,
        "num_tokens_post_padded": blocks.length,
        "mul_routed_weight": gemm.is_down,
        "top_k": 1 if gemm.is_down else routes.slots.shape[1],
        "compute_type": tl.bfloat16 if gemm.out.dtype == torch.bfloat16 else tl.float16,
        "use_fp8_w8a8": gemm.weight.scales is not None,
        "use_int8_w8a8": False,
        "use_int8_w8a16": False,
        "use_int4_w4a16": False,
        "per_channel_quant": False,
    }
