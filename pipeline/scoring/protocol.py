"""Which problems GSM8K's task is given, and how they are put."""

import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from bringup.pipeline.scoring.problems import SAMPLE, SHOTS, read_split

MAX_TOKENS = {"stock": 256, "chat": 512}
PUBLISHED = "2b2e3f9639f6fa28"  # the fingerprint of GSM8K's test split
SCORE_NAME = re.compile(rf"(gsm8k|sample)(_chat)?(_(?!{SHOTS}shot)\d+shot)?")


def fingerprint(first_question: str) -> str:
    return sha256(first_question.strip().encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Scoring:
    data: str = "hub"  # or "sample", or a folder with train.jsonl and test.jsonl
    limit: int | None = None  # scores only the first problems
    protocol: str = "stock"  # or "chat": the shots as turns, with thinking off
    shots: int = SHOTS  # fewer are quicker, and give a score of another name

    @property
    def score_name(self) -> str:
        name = "sample" if self.data == "sample" else "gsm8k"
        name += "_chat" * (self.protocol == "chat")
        return name + f"_{self.shots}shot" * (self.shots != SHOTS)

    @property
    def folder(self) -> Path | None:
        return {"hub": None, "sample": SAMPLE}.get(self.data, Path(self.data).expanduser())

    def fingerprint(self) -> str:
        if self.folder is None:
            return PUBLISHED
        return fingerprint(read_split(self.folder, "test")[0]["question"])
