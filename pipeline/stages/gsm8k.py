"""Score the model on lm-eval's stock GSM8K task."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

from bringup.errors import InputError
from bringup.pipeline.scoring.problems import SAMPLE, SHOTS, read_folder, read_hub
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage


@dataclass(frozen=True)
class Gsm8k(Stage):
    needs = "engine"
    headline = ("strict_match", "flexible_extract", "cut_off", "problems")

    data: str = "hub"  # or "sample", or a folder with train.jsonl and test.jsonl
    limit: int | None = None  # scores only the first problems
    protocol: str = "stock"  # or "chat": shots as turns, thinking off, 512 tokens
    shots: int = SHOTS  # fewer are quicker, and give a score of another name

    def label(self) -> str | None:
        name = "sample" if self.data == "sample" else "gsm8k"
        name += "_chat" * (self.protocol == "chat") + f"_{self.shots}shot" * (self.shots != SHOTS)
        return None if name == "gsm8k" else name

    def skip(self, setup: Setup) -> str | None:
        return "random weights have no accuracy" if setup.random_weights else None

    def check(self, setup: Setup) -> None:
        if self.limit is not None and self.limit < 1:
            raise InputError(f"gsm8k.limit must be at least 1, or null for all, not {self.limit}")
        if self.protocol not in ("stock", "chat"):
            raise InputError(f"gsm8k.protocol={self.protocol} is not one of: stock, chat")
        if not 0 <= self.shots <= SHOTS:
            raise InputError(f"gsm8k.shots must be from 0 to {SHOTS}, not {self.shots}")
        if folder := self._folder():
            read_folder(folder)

    def files(self, setup: Setup) -> Mapping[str, Path]:
        folder = self._folder()
        return {"data": folder / "test.jsonl", "shots": folder / "train.jsonl"} if folder else {}

    def depends_on(self, setup: Setup) -> object:
        return setup.source_key, self.label(), version("lm_eval")

    def fetch(self, setup: Setup) -> None:
        if not self._folder():
            read_hub()

    def run(self, context: Context) -> Metrics:
        from bringup.pipeline.scoring.harness import (
            FILTERS,
            TASK,
            load_gsm8k,
            merge_samples,
            score,
            to_json,
        )
        from bringup.pipeline.scoring.model import EngineModel

        problems = read_folder(folder) if (folder := self._folder()) else read_hub()
        name, chat = self.label() or TASK, self.protocol == "chat"
        model = EngineModel(context.engine, context.progress, chat)
        results = score(model, load_gsm8k(problems, name, self.shots, chat), self.limit)
        rows = merge_samples(results.pop("samples")[name])
        for row in rows:
            completion = model.completions[row["doc_id"]]
            row |= {"tokens": completion.output_tokens, "cut_off": completion.finish == "length"}
        (context.dir / "results.json").write_text(to_json(results, indent=2))
        (context.dir / "samples.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
        if model.truncated:
            context.say(f"{model.truncated} prompts were too long, and lost their first tokens")
        scores = results["results"][name]
        return {
            **{ours: float(scores[f"exact_match,{theirs}"]) for ours, theirs in FILTERS.items()},
            "cut_off": fmean(row["cut_off"] for row in rows),
            "problems": len(rows),
            "truncated_prompts": model.truncated,
        }

    def _folder(self) -> Path | None:
        return {"hub": None, "sample": SAMPLE}.get(self.data, Path(self.data).expanduser())
