import math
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
from bringup.kernels.gemm.layout import part_of
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Packed, Rows, common_format
from bringup.kernels.table import Settings, Table
from bringup.kernels.terms import Terms
from bringup.kernels.tiles import GROUP

_GEMMS = {"bf16": bf16, "fp8": fp8, "nvfp4": fp4, "mxfp4": fp4}


def pack(parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
    if common_format(parts) == "bf16":  # for cuBLAS
        return Packed(torch.cat([part.dequantize(dtype) for part in parts]), (), False)
    for rows, _ in (part.shape for part in parts[:-1]):
        if rows % GROUP.value:
            raise InputError(f"fused quantised projections need rows in 128s, and one has {rows}")
    return pack_tiles(parts, dtype)._replace(outputs=sum(part.shape[0] for part in parts))


def pack_tiles(parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
    """Each part is padded with zeros to whole tiles."""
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


def default_settings(rows: int, weight: Packed, parts: int = 1) -> Settings:
    """The largest tiles that still give most SMs a program."""
    for block_m, block_n in ((128, 128), (64, 128), (64, 64), (32, 64), (16, 64)):
        programs = triton.cdiv(rows, block_m) * shape_of(weight)[0] // block_n * parts
        if programs >= 128 and rows > block_m // 2:
            break
    stages = 3 if block_m == 128 else 4
    return {"block_m": block_m, "block_n": block_n, "warps": 4, "stages": stages}


def parts_of(rows: int, weight: Packed) -> int:
    """With few rows, a program's time is that of its steps, so several programs share them."""
    if gemm_of(weight) is not fp8 or rows > 256:
        return 1
    return math.gcd(4, shape_of(weight)[1] // GROUP.value)


def linear(x: Rows, weight: Packed, table: Table) -> Tensor:
    return _multiply(x, weight, 1, table)[:, 0]


def linear_terms(x: Rows, weight: Packed, table: Table) -> Terms:
    return Terms(_multiply(x, weight, parts_of(len(x.values), weight), table))


def _multiply(x: Rows, weight: Packed, parts: int, table: Table) -> Tensor:
    """[rows, parts, N]: the products over equal parts of K."""
    if not weight.scales:
        return F.linear(x.values, weight.values, weight.bias)[:, None]
    rows, (n, k) = len(x.values), shape_of(weight)
    use = table.settings(table_key(weight), rows) or default_settings(rows, weight, parts)
    out = x.values.new_empty(rows, parts, weight.outputs or n)
    launch(
        _linear,
        (triton.cdiv(out.shape[2], use["block_n"]), triton.cdiv(rows, use["block_m"]), parts),
        *operands(x, weight),
        out,
        rows,
        MULTIPLY=gemm_of(weight).multiply,
        N=out.shape[2],
        K=k,
        PARTS=parts,
        BLOCK_M=use["block_m"],
        BLOCK_N=use["block_n"],
        num_warps=use["warps"],
        num_stages=use["stages"],
    )
    if weight.bias is not None:
        out[:, 0] += weight.bias
    return out


def operands(x: Rows, weight: Packed) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Activations and weights, as `multiply` takes them. Converts `x` if no op has yet."""
    gemm, (rows, width) = gemm_of(weight), x.values.shape
    k = shape_of(weight)[1]
    if (inputs := gemm.ready(x)) is None or width < k:
        inputs, sizes = gemm.empty(rows, k, x.values), {"WIDTH": width, "K": k, "BLOCK": 16}
        grid = k // GROUP.value, triton.cdiv(rows, 16)
        launch(_convert, grid, x.values, inputs, rows, STORE=gemm.store, **sizes)
    return inputs, (weight.values, *weight.scales)


@triton.jit(do_not_specialize=["count"])
def _convert(
    X, Out, count, STORE: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    group, rows = tl.program_id(0), tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    columns, live = group * GROUP + tl.arange(0, GROUP), rows < count
    values = tl.load(X + rows[:, None] * WIDTH + columns, live[:, None] & (columns < WIDTH), 0.0)
    STORE(Out, values, rows, group, live, K)


@triton.jit(do_not_specialize=["count"])
def _linear(
    X, W, Out, count, MULTIPLY: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    column, part = tl.program_id(0).to(tl.int64) * BLOCK_N, tl.program_id(2)
    rows = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    inputs, first = part_of(rows, rows < count, column, part, PARTS)
    product, _ = MULTIPLY(X, inputs, W, first, K // PARTS, BLOCK_N, 0)
    columns, live = column + tl.arange(0, BLOCK_N)[None, :], rows[:, None] < count
    if N % BLOCK_N:
        live &= columns < N
    tl.store(Out + (rows[:, None] * PARTS + part) * N + columns, product, live)
