"""Other engines' expert kernels, in one file each, so that they can be tuned. Imports no torch."""

from typing import NamedTuple

# The module that defines each engine's `fused_moe_kernel`.
MODULES = {
    "vllm": "vllm.model_executor.layers.fused_moe.fused_moe",
    "sglang": "sglang.kernels.ops.moe.fused_moe_triton_kernels",
}
FORMATS = {"bf16": None, "fp8": "fp8_w8a8"}  # those that both run on it, by their names there
BLOCK = 128  # weights share an FP8 scale in squares of this size


class Shard(NamedTuple):
    """What one GPU holds of a layer's experts."""

    format: str
    slots: int
    all_slots: int  # on all GPUs
    top_k: int
    hidden: int
    width: int

    @property
    def block(self) -> list[int] | None:
        return [BLOCK, BLOCK] if self.format == "fp8" else None
