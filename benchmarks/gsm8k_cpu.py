"""Time `python launch.py` beside lm-eval's `hf` backend, on the same GSM8K problems, on CPU.

Each side is one fresh process in bf16, timed from start to exit, with the checkpoint already
downloaded. Ours starts from an empty workdir, so it pays for every stage that scoring needs.
Run from the checkout: `python -m benchmarks.gsm8k_cpu FOLDER`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.granite import LAUNCH, MODEL
from bringup.pipeline.config import Model
from bringup.pipeline.scoring.problems import read_folder
from bringup.pipeline.source import download

BATCH_SIZE = 16


def score_with_hf(model: str, data: Path, limit: int, output: Path) -> None:
    """Through our task loader, which spares their side the indexing of all lm-eval's tasks too."""
    from lm_eval.models.huggingface import HFLM

    from bringup.pipeline.scoring.harness import TASK, load_gsm8k, merge_samples, score

    backend = HFLM(model, device="cpu", dtype="bfloat16", batch_size=BATCH_SIZE)
    rows = merge_samples(score(backend, load_gsm8k(read_folder(data)), limit)["samples"][TASK])
    output.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def timed(*arguments: object, timeout: float | None = None) -> float:
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr, timeout=timeout)
    return time.perf_counter() - start


def read_rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def report(name: str, seconds: float, rows: list[dict[str, Any]]) -> None:
    right = sum(row["strict_match"] for row in rows)
    print(f"{name:8} {seconds:6.1f} s, {right} of {len(rows)} right (strict)", flush=True)


def compare(args: argparse.Namespace, scratch: Path) -> None:
    summary, output = scratch / "summary.json", scratch / "hf.jsonl"
    paths = {
        "model.path": args.model,
        "gsm8k.data": args.data,
        "workdir": scratch,
        "summary": summary,
    }
    settings = ["quant=bf16", "stages=[gsm8k]", f"gsm8k.limit={args.limit}"]
    settings += [f"{key}='{value}'" for key, value in paths.items()]
    our_seconds = timed(LAUNCH, *settings, *args.overrides)
    ours = read_rows(
        Path(json.loads(summary.read_text())["stages"]["gsm8k"]["dir"], "samples.jsonl")
    )
    report("bringup", our_seconds, ours)

    options = [
        "-m",
        __spec__.name,
        args.data,
        "--model",
        args.model,
        "--limit",
        args.limit,
        "--hf-only",
        output,
    ]
    try:
        their_seconds = timed(*options, timeout=args.up_to and args.up_to * our_seconds)
    except subprocess.TimeoutExpired as late:
        print(f"hf       unfinished after {late.timeout:.1f} s\nratio    over {args.up_to:g}")
        return
    theirs = read_rows(output)
    report("hf", their_seconds, theirs)
    print(f"ratio    {their_seconds / our_seconds:6.2f}")
    for key in ("prompt_hash", "completion", "strict_match"):
        equal = sum(a[key] == b[key] for a, b in zip(ours, theirs, strict=True))
        print(f"equal {key}: {equal} of {len(ours)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("overrides", nargs="*", help="more arguments for launch.py")
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--limit", type=int, default=16, help="the number of problems")
    # Without bf16 instructions, torch's bf16 products are slow enough to make this worth having.
    parser.add_argument("--up-to", type=float, metavar="RATIO", help="stop hf at this ratio")
    parser.add_argument("--hf-only", type=Path, metavar="FILE", help="only write hf's samples")
    args = parser.parse_args()
    if args.hf_only:
        return score_with_hf(args.model, args.data, args.limit, args.hf_only)
    if not Path(args.model).is_dir():
        download(Model(path=args.model))
    with tempfile.TemporaryDirectory() as scratch:
        compare(args, Path(scratch))


if __name__ == "__main__":
    main()
