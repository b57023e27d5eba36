"""Our 4-bit encoders beside ModelOpt's and compressed-tensors', on CPU.

Each takes the same bf16 matrices, of the shape of a 397B expert's, to packed codes and scales.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import tests.shims  # noqa: F401

# isort: split
import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from torch import Tensor

from bringup.kernels.formats import Mxfp4, Nvfp4, fp8, nvfp4
from bringup.runtime.checkpoint.encode import PIECE

SHAPE = (1024, 4096)
ROWS = PIECE["cpu"] // SHAPE[1]
SCHEMES = {name: preset_name_to_scheme(name, ["Linear"]) for name in ("NVFP4A16", "MXFP4A16")}


def our_nvfp4(weight: Tensor, by_error: bool = False) -> object:
    """In pieces, as conversion does it."""
    pieces = weight.split(ROWS)
    largest = torch.stack([piece.float().abs().amax() for piece in pieces]).amax()
    scale = fp8.tensor_scale(largest, nvfp4.LARGEST)
    return [Nvfp4.quantize(piece, scale, by_error) for piece in pieces]


def compressed(weight: Tensor, preset: str) -> object:
    scheme, state = SCHEMES[preset], {"weight": weight}
    blocks = weight.unflatten(1, (-1, scheme.weights.group_size))
    low, high, overall = blocks.amin(2), blocks.amax(2), None
    if preset == "NVFP4A16":
        overall = state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    state["weight_scale"], _ = calculate_qparams(low, high, scheme.weights, overall)
    compressor = MXFP4PackedCompressor if overall is None else NVFP4PackedCompressor
    return compressor.compress(state, scheme)


ENCODERS: dict[str, Callable[[Tensor], object]] = {
    "nvfp4 max  bringup": our_nvfp4,
    "nvfp4 max  ModelOpt": lambda weight: NVFP4QTensor.quantize(weight, 16),
    "nvfp4 max  compressed-tensors": lambda weight: compressed(weight, "NVFP4A16"),
    "nvfp4 mse  bringup": lambda weight: our_nvfp4(weight, by_error=True),
    "mxfp4      bringup": lambda weight: [Mxfp4.quantize(piece) for piece in weight.split(ROWS)],
    "mxfp4      ModelOpt": lambda weight: MXFP4QTensor.quantize(weight, 32),
    "mxfp4      compressed-tensors": lambda weight: compressed(weight, "MXFP4A16"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--matrices", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    seconds: dict[str, list[float]] = {name: [] for name in ENCODERS}
    for _ in range(args.matrices):
        weight = (torch.randn(SHAPE) / 64).bfloat16()
        for name, encode in ENCODERS.items():
            start = time.perf_counter()
            encode(weight)
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name:32} {weight.nbytes / 1e9 / median(times):6.3f} GB/s of bf16")


if __name__ == "__main__":
    main()
