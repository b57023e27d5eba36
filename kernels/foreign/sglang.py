"""SGLang's expert kernel, called as version 1.0 calls it."""

from importlib import import_module
from types import SimpleNamespace

from torch import Tensor

from bringup.kernels.foreign import FORMATS, MODULES, Shard
from bringup.kernels.foreign.kernel import SPACE, Blocks, Gemm, shared_arguments, sort_routes
from bringup.kernels.launch import TRITON, adopt
from bringup.kernels.route import Routes
from bringup.kernels.table import Settings

CONFIG_MODULE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config"
_TRITON_DEFAULTS = {"num_warps": 4, "num_stages": 3}


class Sglang:
    space = SPACE

    def __init__(self, shard: Shard) -> None:
        self._shard, self._dtype = shard, FORMATS[shard.format]
        self._config = import_module(CONFIG_MODULE)
        self._moe = import_module(MODULES["sglang"])
        adopt(self._moe.fused_moe_kernel)
        # Its defaults read this one argument of a running server.
        mode = SimpleNamespace(enable_deterministic_inference=False)
        vars(self._config)["get_exec"] = lambda: SimpleNamespace(deterministic=mode)

    def file(self) -> str:
        shard = self._shard
        name = self._config.get_config_file_name(shard.slots, shard.width, self._dtype, shard.block)
        return f"configs/triton_{TRITON.replace('.', '_')}/{name}"

    def default(self, tokens: int) -> Settings:
        shard = self._shard
        sizes = tokens, shard.slots, shard.width, shard.hidden, shard.top_k
        config = self._config.get_default_config(*sizes, self._dtype, False, shard.block)
        return {name: (_TRITON_DEFAULTS | config)[name] for name in SPACE}

    def align(self, slots: Tensor, block_m: int) -> Blocks:
        """Other GPUs' routes make one more group, whose blocks write zeros."""
        routes, groups = slots.numel(), self._shard.slots + 1
        room = min(routes * block_m, routes + groups * (block_m - 1))
        return sort_routes(slots, block_m, room + -room % 4, keep_foreign=True)

    def multiply(self, gemm: Gemm, routes: Routes, blocks: Blocks, settings: Settings) -> None:
        self._moe.invoke_fused_moe_kernel(
            **shared_arguments(gemm, routes, blocks),
            bias=None,
            B_zp=None,
            topk_weights=routes.weights,
            topk_ids=routes.slots,
            config=settings,
            block_shape=self._shard.block,
        )
