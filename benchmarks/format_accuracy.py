"""Granite in each number format: weight error, KL divergence from bf16, and GSM8K.

Run as `python -m benchmarks.format_accuracy DATA WORKDIR`. Stages are cached in WORKDIR, so a run
that was stopped loses only its last row.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from benchmarks.granite import LAUNCH, MODEL
from bringup.pipeline.scoring.problems import read_folder
from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.tokenizer import load_tokenizer
from tests.checkpoints import architecture_of
from tests.tracing import trace

ROWS = {
    "bf16": ["quant=bf16"],
    "fp8": ["quant=fp8"],
    "nvfp4": ["quant=nvfp4"],
    "nvfp4_max": ["quant=nvfp4", "quant.rule=max"],
    "nvfp4_stored": ["quant=nvfp4", "engine.activations=stored"],
    "mxfp4": ["quant=mxfp4"],
}
CALIBRATION_TOKENS = 8192  # of the training split
KL_PROBLEMS = 48  # of the test split, with their answers


def texts(data: Path, split: str) -> list[str]:
    rows = read_folder(data)[split]
    return [f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows]


def launch(row: str, data: Path, workdir: Path, scoring: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        prompts, summary = Path(scratch, "train.jsonl"), Path(scratch, "summary.json")
        prompts.write_text("".join(f"{json.dumps({'prompt': t})}\n" for t in texts(data, "train")))
        paths = {"gsm8k.data": data, "record.prompts": prompts}
        paths |= {"workdir": workdir, "summary": summary}
        overrides = [*ROWS[row], *(f"{key}='{path}'" for key, path in paths.items())]
        overrides += ["stages=[gsm8k]", "ranks=1", "eplb=none", *scoring]
        overrides += [f"record.tokens={CALIBRATION_TOKENS}", "engine.cache_tokens=32768"]
        subprocess.run([sys.executable, LAUNCH, *overrides], check=True, stdout=sys.stderr)
        return json.loads(summary.read_text())["stages"]


def logits(folder: Path, data: Path, activations: str = "native") -> list[Tensor]:
    model = ModelSource(architecture_of(folder), folder)
    tokenizer = load_tokenizer(model)
    prompts = [tokenizer.encode(text) for text in texts(data, "test")[:KL_PROBLEMS]]
    config = EngineConfig(model, activations=activations, cache_tokens=16384)
    return [each.logits for each in trace(config, prompts, new_tokens=1)]


def divergence(reference: list[Tensor], other: list[Tensor]) -> tuple[float, int]:
    """The mean over tokens in nats, and their count."""
    each: list[float] = []
    for p, q in zip(reference, other, strict=True):
        p, q = p.float().log_softmax(1), q.float().log_softmax(1)
        each += (p.exp() * (p - q)).sum(1).tolist()
    return fmean(each), len(each)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--limit", type=int, default=200, help="the number of GSM8K problems")
    parser.add_argument("--shots", type=int, default=2, help="5 takes twice as long")
    args = parser.parse_args()
    scoring = [f"gsm8k.limit={args.limit}", f"gsm8k.shots={args.shots}"]
    # All first, since this process keeps gigabytes once it has run a model.
    launched = {row: launch(row, args.data, args.workdir, scoring) for row in args.rows}
    source = Path(hf_hub_download(MODEL, "config.json", local_files_only=True)).parent
    reference = logits(source, args.data)
    for row, stages in launched.items():
        other = reference
        if converted := stages["convert"]["dir"]:
            activations = "stored" if row.endswith("stored") else "native"
            other = logits(Path(converted), args.data, activations)
        kl, tokens = divergence(reference, other)
        result = {k: stages["convert"]["metrics"].get(k) for k in ("output_gb", "relative_error")}
        result |= {"kl": kl, "kl_tokens": tokens, **stages["gsm8k"]["metrics"]}
        print(row, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
