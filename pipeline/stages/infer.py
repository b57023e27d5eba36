"""Complete the prompts of a file."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bringup.errors import InputError
from bringup.pipeline.prompts import prompts_file, read_prompts
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage
from bringup.runtime.query import Query
from bringup.runtime.request import Sampling


@dataclass(frozen=True)
class Infer(Stage):
    needs = "engine"
    headline = ("prompts", "output_tokens")

    prompts: str = "sample"
    max_tokens: int = 64
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0  # prompt i samples with seed + i
    stop: list[str] = field(default_factory=list)

    def check(self, setup: Setup) -> None:
        self._queries()

    def files(self, setup: Setup) -> Mapping[str, Path]:
        return {"prompts": prompts_file(self.prompts)}

    def run(self, context: Context) -> Metrics:
        queries, engine = self._queries(), context.engine
        start = time.perf_counter()
        completions = engine.generate(queries, context.progress)
        seconds = time.perf_counter() - start
        with (context.dir / "completions.jsonl").open("w", encoding="utf-8") as file:
            for query, completion in zip(queries, completions, strict=True):
                row = {
                    "prompt": query.prompt,
                    "completion": completion.text,
                    "finish_reason": completion.finish,
                    "prompt_tokens": completion.prompt_tokens,
                    "token_ids": completion.tokens,
                }
                print(json.dumps(row, ensure_ascii=False), file=file)
        output_tokens = sum(completion.output_tokens for completion in completions)
        return {
            "prompts": len(queries),
            "input_tokens": sum(completion.prompt_tokens for completion in completions),
            "output_tokens": output_tokens,
            "output_throughput": output_tokens / seconds,
        }

    def _queries(self) -> list[Query]:
        settings = (self.max_tokens, self.temperature, self.top_k, self.top_p)
        prompts = read_prompts(prompts_file(self.prompts))
        try:
            return [
                Query(prompt, Sampling(*settings, seed), tuple(self.stop))
                for seed, prompt in enumerate(prompts, self.seed)
            ]
        except InputError as error:
            raise InputError(f"infer: {error}") from None
