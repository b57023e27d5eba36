from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from bringup.errors import InputError
from bringup.kernels.formats import Fp8, Matrix, fp8
from bringup.kernels.launch import await_inputs, launch
from bringup.kernels.linear import Packed, Rows, common_format
from bringup.kernels.table import Settings, Table
from bringup.kernels.tiles import GROUP, multiply, quantize

SPACE = {"block_m": (16, 32, 64, 128), "block_n": (32, 64, 128), "warps": (4, 8), "stages": (3, 4, 6, 8)}


def pack(parts: Sequence[Matrix], dtype: torch.dtype) -> Packed:
    quantised = [part for part in parts if isinstance(part, Fp8)]
    if common_format(parts) != "fp8":
        return Packed(torch.cat([part.dequantize(dtype) for part in parts]), None, False)
    for part in quantised:
        require_whole_blocks(part.codes)
    codes = torch.cat([part.codes for part in quantised])
    return Packed(codes, torch.cat([part.scales for part in quantised]).float(), True)


def require_whole_blocks(matrix: Tensor) -> None:
    if any(size % fp8.BLOCK for size in matrix.shape):
        raise InputError(
            f"the Triton GEMMs need sizes that divide by {fp8.BLOCK}, not {tuple(matrix.shape)}"
        )


def table_key(weight: Packed) -> str:
    return "linear fp8 N={} K={}".format(*weight.values.shape)


def default_settings(rows: int, weight: Packed) -> Settings:
    """The largest tiles that still give most SMs a program."""
    for block_m, block_n in ((128, 128), (64, 128), (64, 64), (32, 64), (16, 64)):
        programs = triton.cdiv(rows, block_m) * len(weight.values) // block_n
        if programs >= 128 and rows > block_m // 2:
            break
    warps = 8 if block_m == 128 else 4
    return {"block_m": block_m, "block_n": block_n, "warps": warps, "stages": 4}


def linear(x: Rows, weight: Packed, table: Table) -> Tensor:
    if weight.scales is None:
        return F.linear(x.values, weight.values)  # cuBLAS
    rows, (n, k) = len(x.values), weight.values.shape
    use = table.settings(table_key(weight), rows) or default_settings(rows, weight)
    out = x.values.new_empty(rows, n)
    launch(
        _linear,
        (n // use["block_n"], triton.cdiv(rows, use["block_m"])),
        *operands(x, weight),
        out,
        rows,
        N=n,
        K=k,
        BLOCK_M=use["block_m"],
        BLOCK_N=use["block_n"],
        num_warps=use["warps"],
        num_stages=use["stages"],
    )
    return out


def operands(x: Rows, weight: Packed) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """Activations, their scales, weights and their scales. Quantises `x` if no op has yet."""
    if weight.scales is None:
        return x.values, None, weight.values, None
    if x.codes is not None:
        return x.codes, x.scales, weight.values, weight.scales
    codes, scales = empty_fp8(x.values.shape, x.values.device)
    groups = scales.numel()
    launch(_quantize, (triton.cdiv(groups, 16),), x.values, codes, scales, groups, BLOCK=16)
    return codes, scales, weight.values, weight.scales


def empty_fp8(shape: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
    return codes, torch.empty(shape[0], shape[1] // fp8.BLOCK, device=device)


@triton.jit(do_not_specialize=["count"])
def _quantize(X, Codes, Scales, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    groups = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at, live = groups[:, None] * GROUP + tl.arange(0, GROUP), groups < count
    codes, scales = quantize(tl.load(X + at, live[:, None]))
    tl.store(Codes + at, codes, live[:, None])
    tl.store(Scales + groups, scales, live)


@triton.jit(do_not_specialize=["count"])
def _linear(
    X, XScales, W, WScales, Out, count,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    column = tl.program_id(0) * BLOCK_N
    rows = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    read = tl.minimum(rows, count - 1)
    product, _ = multiply(
        X + read * K,
        XScales + read * (K // GROUP),
        W + column.to(tl.int64) * K,
        WScales + column // GROUP * (K // GROUP),
        K,
        BLOCK_N,
        GROUP,
    )
    at = Out + rows[:, None] * N + column + tl.arange(0, BLOCK_N)
    tl.store(at, product, rows[:, None] < count)
