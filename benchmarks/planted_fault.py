"""Granite with gate and up swapped in every fourth layer, for `gate` to catch.

Run as `python -m benchmarks.planted_fault FOLDER`, and score FOLDER with `model.path`.
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.granite import MODEL
from tests.checkpoints import rewrite


def swap(tensors: dict) -> None:
    for layer in range(3, 24, 4):
        name = f"model.layers.{layer}.block_sparse_moe.input_linear.weight"
        tensors[name] = tensors[name].roll(tensors[name].shape[1] // 2, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, source = parser.parse_args().folder, Path(snapshot_download(MODEL))
    rewrite(source, folder, swap)
    for file in source.glob("*token*.json"):
        shutil.copy(file, folder)
