"""Score the model on lm-eval's stock GSM8K task."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

from bringup.errors import InputError, require_at_least, require_choice
from bringup.pipeline.scoring.problems import SHOTS, read_folder, read_hub
from bringup.pipeline.scoring.protocol import MAX_TOKENS, Scoring
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.tokenizer import lacks_chat_template


@dataclass(frozen=True)
class Gsm8k(Scoring, Stage):
    needs = "engine"
    headline = ("strict_match", "flexible_extract", "cut_off", "problems")

    def label(self) -> str | None:
        return None if self.score_name == "gsm8k" else self.score_name

    def skip(self, setup: Setup) -> str | None:
        return "random weights have no accuracy" if setup.random_weights else None

    def check(self, setup: Setup) -> None:
        require_at_least(1, "gsm8k.", self, "limit")
        require_choice("gsm8k.protocol", self.protocol, *MAX_TOKENS)
        if (tokens := MAX_TOKENS[self.protocol]) >= setup.max_length:
            raise InputError(
                f"gsm8k generates {tokens} tokens; the engine takes {setup.max_length}"
            )
        if (
            self.protocol == "chat"
            and not setup.engine.is_url
            and lacks_chat_template(setup.source)
        ):
            raise InputError("gsm8k.protocol=chat needs a chat template; try gsm8k.protocol=stock")
        if not 0 <= self.shots <= SHOTS:
            raise InputError(f"gsm8k.shots must be from 0 to {SHOTS}, not {self.shots}")
        if folder := self.folder:
            read_folder(folder)

    def files(self, setup: Setup) -> Mapping[str, Path]:
        folder = self.folder
        return {"data": folder / "test.jsonl", "shots": folder / "train.jsonl"} if folder else {}

    def depends_on(self, setup: Setup) -> object:
        return setup.source_key, self.label(), version("lm_eval")

    def fetch(self, setup: Setup) -> None:
        if not self.folder:
            read_hub()

    def run(self, context: Context) -> Metrics:
        from bringup.pipeline.scoring.harness import (
            FILTERS,
            load_gsm8k,
            merge_samples,
            score,
            to_json,
        )
        from bringup.pipeline.scoring.model import EngineModel

        problems = read_folder(folder) if (folder := self.folder) else read_hub()
        name, chat = self.score_name, self.protocol == "chat"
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
