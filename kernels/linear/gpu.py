from collections.abc import Sequence
from types import ModuleType

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from bringup.errors import InputError
from bringup.kernels.formats import Matrix
from bringup.kernels.gemm import bf16, fp4, fp8
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Packed, Rows, common_format
from bringup.kernels.table import Settings, Table
from bringup.kernels.tiles import GROUP

SPACE = {
    "block_m": (16, 32, 64, 128),
    "block_n": (32, 64, 128),
    "warps": (4, 8),
    "stages": (3, 4, 6, 8),
}
_GEMMS = {"bf16": bf16, "fp8": fp8, "nvfp4": fp4, "mxfp4": fp4}


def pack(parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
    if common_format(parts) == "bf16":  # for cuBLAS
        return Packed(torch.cat([part.dequantize(dtype) for part in parts]), (), False)
    return pack_tiles(parts, dtype)


def pack_tiles(parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
    for shape in {part.shape for part in parts}:
        if any(size % GROUP.value for size in shape):
            raise InputError(f"the Triton GEMMs need sizes that divide by 128, not {shape}")
    gemm = _GEMMS[common_format(parts)]
    tiles, *scales = gemm.pack(parts, dtype)
    return Packed(tiles, tuple(scales), gemm is fp8)


def gemm_of(weight: Packed) -> ModuleType:
    return {torch.float8_e4m3fn: fp8, torch.int16: fp4}.get(weight.values.dtype, bf16)


def shape_of(weight: Packed) -> tuple[int, int]:
    """N and K of a weight in tiles."""
    down, across, rows, _ = weight.values.shape
    return down * rows, across * gemm_of(weight).DEPTH.value


def table_key(weight: Packed) -> str:
    return "linear {} N={} K={}".format(gemm_of(weight).NAME, *shape_of(weight))


def default_settings(rows: int, weight: Packed) -> Settings:
    """The largest tiles that still give most SMs a program."""
    for block_m, block_n in ((128, 128), (64, 128), (64, 64), (32, 64), (16, 64)):
        programs = triton.cdiv(rows, block_m) * shape_of(weight)[0] // block_n
        if programs >= 128 and rows > block_m // 2:
            break
    warps = 8 if block_m == 128 else 4
    return {"block_m": block_m, "block_n": block_n, "warps": warps, "stages": 4}


def linear(x: Rows, weight: Packed, table: Table) -> Tensor:
    if not weight.scales:
        return F.linear(x.values, weight.values)
    rows, (n, k) = len(x.values), shape_of(weight)
    use = table.settings(table_key(weight), rows) or default_settings(rows, weight)
    out = x.values.new_empty(rows, n)
    launch(
        _linear,
        (n // use["block_n"], triton.cdiv(rows, use["block_m"])),
        *operands(x, weight),
        out,
        rows,
        MULTIPLY=gemm_of(weight).multiply,
        N=n,
        K=k,
        BLOCK_M=use["block_m"],
        BLOCK_N=use["block_n"],
        num_warps=use["warps"],
        num_stages=use["stages"],
    )
    return out


def operands(x: Rows, weight: Packed) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Activations and weights, as `multiply` takes them. Converts `x` if no op has yet."""
    gemm, (rows, width) = gemm_of(weight), x.values.shape
    if (inputs := gemm.ready(x)) is None:
        inputs = gemm.empty(rows, width, x.values)
        grid = width // GROUP.value, triton.cdiv(rows, 16)
        launch(_convert, grid, x.values, inputs, rows, STORE=gemm.store, K=width, BLOCK=16)
    return inputs, (weight.values, *weight.scales)


@triton.jit(do_not_specialize=["count"])
def _convert(
    X, Out, count, STORE: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):  # fmt: skip
    await_inputs(PDL)
    group, rows = tl.program_id(0), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = X + rows[:, None] * K + group * GROUP + tl.arange(0, GROUP)
    STORE(Out, tl.load(at, rows[:, None] < count), rows, group, rows < count, K)


@triton.jit(do_not_specialize=["count"])
def _linear(
    X, W, Out, count, MULTIPLY: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    column = tl.program_id(0).to(tl.int64) * BLOCK_N
    rows = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    product, _ = MULTIPLY(X, tl.minimum(rows, count - 1), W, column, K, BLOCK_N, 0)
    at = Out + rows[:, None] * N + column + tl.arange(0, BLOCK_N)
    tl.store(at, product, rows[:, None] < count)
