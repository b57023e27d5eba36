"""vLLM's expert kernel, called as version 0.36 calls it."""

from importlib import import_module

from torch import Tensor

from bringup.kernels.foreign import FORMATS, MODULES, Shard
from bringup.kernels.foreign.kernel import SPACE, Blocks, Gemm, shared_arguments, sort_routes
from bringup.kernels.launch import adopt
from bringup.kernels.route import Routes
from bringup.kernels.table import Settings, Space


class Vllm:
    def __init__(self, shard: Shard) -> None:
        self._shard, self._dtype = shard, FORMATS[shard.format]
        # Its tuner starts at 16 rows, but the kernel takes 8.
        self.space: Space = {**SPACE, "BLOCK_SIZE_M": (8, *SPACE["BLOCK_SIZE_M"])}
        self._moe = import_module(MODULES["vllm"])
        adopt(self._moe.fused_moe_kernel)

    def file(self) -> str:
        shard = self._shard
        return self._moe.get_config_file_name(shard.slots, shard.width, self._dtype, shard.block)

    def default(self, tokens: int) -> Settings:
        shard = self._shard
        sizes = tokens, shard.slots, shard.width, shard.hidden, shard.top_k
        config = self._moe.get_default_config(*sizes, self._dtype, shard.block)
        return {name: config[name] for name in SPACE}

    def align(self, slots: Tensor, block_m: int) -> Blocks:
        routes, experts = slots.numel(), self._shard.all_slots
        if self._shard.slots == experts and 4 * routes <= experts:  # too few to be worth sorting
            return Blocks(None, slots.flatten(), slots.new_full((1,), routes * block_m))
        room = min(routes * block_m, routes + experts * (block_m - 1))
        return sort_routes(slots, block_m, room, keep_foreign=False)

    def multiply(self, gemm: Gemm, routes: Routes, blocks: Blocks, settings: Settings) -> None:
        self._moe.invoke_fused_moe_triton_kernel(
            **shared_arguments(gemm, routes, blocks),
            topk_weights=routes.weights if gemm.is_down else None,
            config=settings,
            block_shape=self._shard.block,
        )
