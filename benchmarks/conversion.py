"""Convert generated layers of Qwen3.5-397B to NVFP4: speed, peak memory, and the encoder's share.

Run as `python -m benchmarks.conversion`. Two layers with all 512 experts make 30 GB, and each has a
tensor of 2^32 elements. On a GPU, `--experts 48 --layers 1 --vocabulary 1024` takes seconds.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from bringup.kernels.formats import Nvfp4
from bringup.runtime.checkpoint.convert import convert
from bringup.runtime.checkpoint.plan import Plan, plan_conversion
from bringup.runtime.checkpoint.reader import read_tensor
from bringup.runtime.checkpoint.shards import SINGLE, Stored, lay_out
from bringup.runtime.models import describe
from tests.checkpoints import NVFP4, QWEN_397B

RELEASE_GB = 806.8


def generate(folder: Path, config: dict) -> None:
    """Gaussian weights. One buffer of them is repeated, which the encoder cannot exploit."""
    shapes = {}
    for weight in describe(config).weights():
        whole = weight.fused or weight
        shapes[whole.name] = Stored(whole.name, "BF16", whole.shape)
    header, tensors = lay_out(folder / SINGLE, shapes.values())
    total = sum(tensor.size for tensor in tensors)
    torch.manual_seed(0)
    noise = (torch.randn(2**23 + 1) / 64).bfloat16().view(torch.uint8).numpy().data
    with (folder / SINGLE).open("wb") as file:
        file.write(header)
        for start in range(0, total, len(noise)):
            file.write(noise[: total - start])
        os.fsync(file.fileno())
    (folder / "config.json").write_text(json.dumps(config))


def evict(plan: Plan) -> None:
    """From the page cache, which could not hold a real source."""
    with (plan.source / SINGLE).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def files_alone(plan: Plan, scratch: Path) -> float:
    """Seconds to read the source and write as many bytes as the output has."""
    evict(plan)
    start, buffer = time.perf_counter(), bytearray(2**23)
    with (plan.source / SINGLE).open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    with scratch.open("wb") as file:
        for _ in range(0, plan.output_bytes, len(buffer)):
            file.write(buffer)
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    scratch.unlink()
    return seconds


def encoding_alone(plan: Plan, by_error: bool) -> float:
    """Seconds for every expert, from weights that are already on the GPU."""
    moves = [move for shard in plan.shards for move in shard.moves if move.target.format == "nvfp4"]
    weight = read_tensor(moves[0].source.parts[0])
    on_gpu = weight.cuda()
    ours, expected = (Nvfp4.quantize(each, by_error=by_error) for each in (on_gpu, weight))
    differing = int((ours.codes.cpu() != expected.codes).sum())
    print(f"{differing} of {expected.codes.numel():,} bytes differ from the CPU's")
    start = time.perf_counter()
    for _ in moves:
        Nvfp4.quantize(on_gpu, by_error=by_error)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def report(plan: Plan, name: str, seconds: float) -> None:
    speed = plan.source_bytes / 1e9 / seconds
    print(f"{name:16} {seconds:7.2f} s {speed:6.2f} GB/s; 397B: {RELEASE_GB / speed / 60:.0f} min")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=512)
    parser.add_argument("--vocabulary", type=int, default=248320)
    parser.add_argument("--rules", nargs="+", choices=("mse", "max"), default=["mse", "max"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dir", help="on the disk to measure; the default is the temporary one")
    args = parser.parse_args()
    sizes = {"num_hidden_layers": args.layers, "num_experts": args.experts}
    sizes["vocab_size"] = args.vocabulary
    config = QWEN_397B | {"text_config": QWEN_397B["text_config"] | sizes}
    architecture = describe(config)
    ranges = {weight.name: 8.0 for weight in architecture.weights()}
    folder = partial(tempfile.TemporaryDirectory, dir=args.dir)
    with folder() as source:
        generate(Path(source), config)
        plan = plan_conversion(Path(source), architecture, NVFP4)
        print(f"{plan.source_bytes / 1e9:.1f} GB to {plan.output_bytes / 1e9:.1f} GB")
        report(plan, "files alone", files_alone(plan, Path(source, "scratch")))
        for rule in args.rules:
            if args.device == "cuda":
                report(plan, f"encoding, {rule}", encoding_alone(plan, rule == "mse"))
            with folder() as output:
                evict(plan)
                start = time.perf_counter()
                losses = convert(
                    plan, Path(output), lambda done, total: None, ranges, rule == "mse", args.device
                )
                report(plan, f"conversion, {rule}", time.perf_counter() - start)
                print(f"worst relative error {max(loss.worst for loss in losses.values()):.4f}")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
