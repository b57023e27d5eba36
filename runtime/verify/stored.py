"""A checkpoint's tensors for transformers' loader, read by safetensors and decoded by transformers.

Its quantisers would do this, but they decode partial FP8 blocks wrongly and drop fused scales.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bringup.errors import InputError
from bringup.runtime.checkpoint.shards import shard_files


@dataclass(frozen=True)
class Lazy:
    """The loader reads `tensor[...]`, and only of the tensors that its model has."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: object) -> Tensor:
        return self.read()


def lazy_tensors(folder: Path, fp8_block: list[int] | None, device: str) -> dict[str, Lazy]:
    """By their names on disk, with codes and their scales as one."""
    files: dict[str, Path] = {}
    for file in shard_files(folder):
        with safe_open(file, "pt") as opened:
            files |= dict.fromkeys(opened.keys(), file)

    def raw(name: str) -> Tensor:
        with safe_open(files[name], "pt") as opened:  # a file kept open would stay in memory
            return opened.get_tensor(name).to(device)

    def decoded(name: str) -> Tensor:
        if name not in files:
            parts = raw(f"{name}_blocks"), raw(f"{name}_scales")
            return convert_moe_packed_tensors(*parts)  # in bf16, which holds every value
        if fp8_block and f"{name}_scale_inv" in files:
            return _from_fp8(raw(name), raw(f"{name}_scale_inv"), fp8_block)
        if (tensor := raw(name)).itemsize == 1:
            raise InputError(f"{name} is quantised in a way that transformers cannot read")
        return tensor

    weights = (name for name in files if not name.endswith(("_scale_inv", "_scales")))
    names = (name.removesuffix("_blocks") for name in weights)
    return {name: Lazy(partial(decoded, name)) for name in names}


def _from_fp8(codes: Tensor, scales: Tensor, block: list[int]) -> Tensor:
    """[..., N, K]. The decoder infers a block's size from the shapes, so blocks are made whole."""
    rows, columns = codes.shape[-2:]
    whole = F.pad(codes.float(), (0, -columns % block[1], 0, -rows % block[0]))
    return Fp8Dequantize(None)._dequantize_one(whole, scales.float())[..., :rows, :columns]
