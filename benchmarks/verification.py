"""`verify` on Granite: honest formats, planted faults, and its memory at several depths.

Run as `python -m benchmarks.verification WORKDIR [ROW ...]`. Each row takes about a minute on two
cores, but for `deep`, which writes a checkpoint of 26 GB and runs only when it is named.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from benchmarks.granite import LAUNCH, MODEL
from benchmarks.planted_fault import swap
from bringup.runtime.checkpoint.files import read_config
from bringup.runtime.checkpoint.shards import INDEX
from bringup.runtime.verify import verdict
from tests.checkpoints import FP8, converted, rewrite, tensors_of

SETTINGS = {
    "float32": ["engine.dtype=float32"],
    "bf16": [],
    "fp8": ["quant=fp8"],
    "nvfp4": ["quant=nvfp4"],
    "nvfp4_stored": ["quant=nvfp4_mixed", "engine.activations=stored"],
    "mxfp4": ["quant=mxfp4"],
    "norm": [],
    "swap": ["quant=mxfp4"],  # whose limit is the loosest
    "scale": [],
    "shallow": ["model.layers=2"],
    "deep": ["verify.tokens=256"],
}
COPIES = 10  # of the 24 layers, in `deep`


def offset_norms(tensors: dict) -> None:
    """As if they were read as `1 + weight`."""
    tensors |= {name: 1 + value for name, value in tensors.items() if name.endswith("norm.weight")}


def invert_scale(tensors: dict) -> None:
    tensors["model.layers.9.self_attn.o_proj.weight_scale_inv"].reciprocal_()


FAULTS: dict[str, Callable[[dict], None]] = {
    "norm": offset_norms,
    "swap": swap,
    "scale": invert_scale,
}


def deepen(source: Path, folder: Path) -> None:
    files, tensors, config = {}, tensors_of(source), read_config(source)
    for copy in range(COPIES):
        shard = {}
        for name, tensor in tensors.items():
            parts = name.split(".")
            if parts[1] == "layers":
                parts[2] = str(int(parts[2]) + copy * config["num_hidden_layers"])
            if (name := ".".join(parts)) not in files:
                shard[name], files[name] = tensor, f"{copy}.safetensors"
        save_file(shard, folder / f"{copy}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    config["num_hidden_layers"] *= COPIES
    (folder / "config.json").write_text(json.dumps(config))


def launch(row: str, source: Path, workdir: Path, scratch: Path) -> dict[str, Any]:
    paths = {"model.path": source, "workdir": workdir, "summary": scratch / "summary.json"}
    if row in FAULTS or row == "deep":
        paths["model.path"] = folder = scratch / row
        folder.mkdir()
        if row == "deep":
            deepen(source, folder)
        else:
            paths["verify.reference"] = source
            healthy = converted(source, scratch / "fp8", FP8) if row == "scale" else source
            rewrite(healthy, folder, FAULTS[row])
        for file in source.glob("*token*.json"):
            shutil.copy(file, folder)
    overrides = ["model=custom", "stages=[verify]", "engine.device=cpu", *SETTINGS[row]]
    overrides += (f"{key}='{path}'" for key, path in paths.items())
    subprocess.run([sys.executable, LAUNCH, *overrides], stdout=sys.stderr)  # a fault exits with 1
    return json.loads(paths["summary"].read_text())["stages"]["verify"]["metrics"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("rows", nargs="*", choices=SETTINGS)
    args, source = parser.parse_args(), Path(snapshot_download(MODEL))
    args.workdir.mkdir(parents=True, exist_ok=True)
    for row in args.rows or [row for row in SETTINGS if row != "deep"]:
        with tempfile.TemporaryDirectory(dir=args.workdir) as scratch:
            metrics = launch(row, source, args.workdir, Path(scratch))
        result = {name: value for name, value in metrics.items() if "/" not in name}
        for block in verdict.BLOCKS:
            result[block] = max(metrics[f"{block}/{layer}"] for layer in verdict.layers(metrics))
        over = {name: metrics[name] for name in verdict.divergences(metrics)[:8]}
        print(row, json.dumps(result), "over:", json.dumps(over), flush=True)


if __name__ == "__main__":
    main()
