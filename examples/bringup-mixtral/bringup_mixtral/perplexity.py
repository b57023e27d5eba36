"""The engine's perplexity on the prompts of a file."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from bringup.errors import InputError
from bringup.pipeline.prompts import prompts_file, read_prompts
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.query import Query
from bringup.runtime.request import Sampling


@dataclass(frozen=True)
class Perplexity(Stage):
    needs = "engine"

    prompts: str = "sample"

    def check(self, setup: Setup) -> None:
        if not setup.engine.is_native:
            raise InputError("perplexity needs engine=native")
        read_prompts(prompts_file(self.prompts))

    def files(self, setup: Setup) -> Mapping[str, Path]:
        return {"prompts": prompts_file(self.prompts)}

    def run(self, context: Context) -> Metrics:
        scored = Sampling(max_tokens=1, logprobs=0, score_prompt=True)
        queries = [Query(text, scored) for text in read_prompts(prompts_file(self.prompts))]
        completions = context.engine.generate(queries, context.progress)
        # The last score is that of the generated token.
        logprobs = [score.logprob for each in completions for score in each.scores[:-1]]
        if not logprobs:
            raise InputError("perplexity needs a prompt of at least two tokens")
        (context.dir / "logprobs.json").write_text(json.dumps(logprobs))
        return {"tokens": len(logprobs), "perplexity": math.exp(-fmean(logprobs))}
