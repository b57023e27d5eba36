"""Run prompts through the source model, and keep its expert load and activation ranges."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bringup.errors import InputError, require_at_least
from bringup.pipeline.prompts import prompts_file, read_prompts
from bringup.pipeline.scoring.problems import HUB_ID, read_hub
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Context, Metrics, Stage

GSM8K_TRAIN = "gsm8k_train"
RANDOM_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class Record(Stage):
    prompts: str = "sample"  # or "gsm8k_train", or a file
    tokens: int | None = None  # stop once the prompts add up to this many
    max_prompt_tokens: int = 4096  # longer prompts are cut
    random_tokens: int = 16384  # seeded ids, which take the prompts' place with random weights

    needs = "device"
    version = 2
    headline = ("tokens", "max_over_mean", "never_routed")

    def check(self, setup: Setup) -> None:
        require_at_least(1, "record.", self, "tokens", "max_prompt_tokens", "random_tokens")
        if self.prompts != GSM8K_TRAIN:
            read_prompts(prompts_file(self.prompts))

    def files(self, setup: Setup) -> Mapping[str, Path]:
        return {} if self.prompts == GSM8K_TRAIN else {"prompts": prompts_file(self.prompts)}

    def fetch(self, setup: Setup) -> None:
        if self.prompts == GSM8K_TRAIN and not setup.random_weights:
            _gsm8k_train()

    def run(self, context: Context) -> Metrics:
        from bringup.runtime.record import record

        setup = context.setup
        prompts = self._random_ids(setup) if setup.random_weights else self._encode(setup)
        recording = record(setup.source, prompts, setup.device, context.progress)
        dense = setup.architecture.dense_layers  # files have a row for these too, as SGLang's do
        load = recording.load[dense:]  # [layers, experts]
        never_routed = [np.flatnonzero(counts == 0).tolist() for counts in load]
        ranges = {name: float(value) for name, value in recording.ranges.items()}
        for name, content in {
            "load.json": {"logical_count": recording.load.tolist()},
            "load_halves.json": {"version": 1, "logical_count": recording.halves.tolist()},
            "ranges.json": {"version": 1, "ranges": ranges},
            "never_routed.json": {"version": 1, "experts": [[]] * dense + never_routed},
        }.items():
            (context.dir / name).write_text(json.dumps(content))
        return {
            "prompts": len(prompts),
            "tokens": sum(map(len, prompts)),
            "max_over_mean": (load.max(axis=1) / load.mean(axis=1)).mean(),
            "never_routed": sum(map(len, never_routed)),
        }

    def _random_ids(self, setup: Setup) -> list[list[int]]:
        architecture = setup.architecture
        ids = np.random.default_rng(0).integers(architecture.vocab_size, size=self.random_tokens)
        length = min(RANDOM_PROMPT_TOKENS, architecture.max_length)
        return [ids[start : start + length].tolist() for start in range(0, len(ids), length)]

    def _encode(self, setup: Setup) -> list[list[int]]:
        from bringup.runtime.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(setup.source)
        from_hub = self.prompts == GSM8K_TRAIN
        longest = min(self.max_prompt_tokens, setup.architecture.max_length)
        prompts, total = [], 0
        for text in _gsm8k_train() if from_hub else read_prompts(prompts_file(self.prompts)):
            if ids := tokenizer.encode(text)[:longest]:
                prompts.append(ids)
                total += len(ids)
            if self.tokens and total >= self.tokens:
                break
        if not prompts:
            raise InputError(f"the tokenizer makes no tokens of record.prompts={self.prompts}")
        return prompts


def _gsm8k_train() -> list[str]:
    try:
        rows = read_hub()["train"]
    except InputError:
        raise InputError(
            f"record.prompts={GSM8K_TRAIN}: cannot get {HUB_ID} from the Hugging Face hub. "
            "Try record.prompts=FILE, or record.prompts=sample for a quick check"
        ) from None
    return [f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows]
