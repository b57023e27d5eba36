"""Judge GSM8K's score against a baseline run, or else against a published reference."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from bringup.errors import InputError, require_choice
from bringup.pipeline.prompts import read_lines
from bringup.pipeline.scoring.protocol import PUBLISHED, SCORE_NAME, fingerprint
from bringup.pipeline.scoring.verdicts import Verdict, against_baseline, against_reference
from bringup.pipeline.setup import Setup
from bringup.pipeline.stage import Conclusion, Context, Metrics, Stage
from bringup.runtime.checkpoint.layouts import LAYOUTS
from bringup.runtime.documents import read_json

MATCHES = ("strict_match", "flexible_extract")
Rows = dict[str, dict[str, Any]]  # by the hash of the prompt, which covers its shots


@dataclass(frozen=True)
class Reference:
    protocol: str = "gsm8k"  # the name of the score, such as gsm8k_chat
    experts: str = "bf16"  # their format
    score: float = 0.0  # the mean of the two matches, in points
    source: str = ""

    def __post_init__(self) -> None:
        """One that could never apply, or never fail, would let a broken model through."""
        if not SCORE_NAME.fullmatch(self.protocol):
            raise InputError(
                f"gate.references has protocol={self.protocol}; "
                "give a score's name, such as gsm8k, gsm8k_chat or gsm8k_2shot"
            )
        require_choice("gate.references: experts", self.experts, *LAYOUTS)
        if not 1 < self.score <= 100:
            raise InputError(f"gate.references has score={self.score}; give points out of 100")


@dataclass(frozen=True)
class Gate(Stage):
    follows = "gsm8k"
    reads_weights = False

    baseline: str | None = None  # the folder of another run's `gsm8k`
    match: str = "flexible_extract"  # which the baseline is compared by
    tolerance: float = 2.0  # points; a pass rules out a larger drop from the baseline
    references: list[Reference] = field(default_factory=list)

    def skip(self, setup: Setup) -> str | None:
        if setup.random_weights:
            return "random weights have no accuracy"
        if not (self.baseline or self._reference(setup)):
            return "no gate.baseline, and no reference for these problems, protocol and format"
        return None

    def check(self, setup: Setup) -> None:
        require_choice("gate.match", self.match, *MATCHES)
        if not self.tolerance > 0:
            raise InputError(f"gate.tolerance={self.tolerance} must be above 0")
        if samples := self.files(setup).get("baseline"):
            if (
                fingerprint(next(iter(_read(samples).values()))["question"])
                != setup.scoring.fingerprint()
            ):
                raise InputError("gate.baseline has other problems than gsm8k.data")
            theirs = list(read_json(samples.with_name("results.json")).get("results", ()))
            if theirs != [ours := setup.scoring.score_name]:
                raise InputError(f"gate.baseline scored {' '.join(theirs)}, and this run {ours}")

    def inputs(self, setup: Setup) -> tuple[str, ...]:
        return ("gsm8k",)

    def files(self, setup: Setup) -> Mapping[str, Path]:
        folder = Path(self.baseline or "").expanduser()
        return {"baseline": folder / "samples.jsonl"} if self.baseline else {}

    def depends_on(self, setup: Setup) -> object:
        return self._reference(setup)

    def run(self, context: Context) -> Metrics:
        scored = context.inputs["gsm8k"]
        rows = _read(scored / "samples.jsonl")
        if samples := self.files(context.setup).get("baseline"):
            metrics = self._pair(rows, _read(samples), context.dir)
            report: dict[str, Any] = {"baseline": self.baseline}
        else:
            reference = self._reference(context.setup)
            assert reference is not None
            score = 100 * fmean(row[match] for row in rows.values() for match in MATCHES)
            metrics = against_reference(score, reference.score, len(rows))
            metrics["problems"], report = len(rows), {"published": asdict(reference)}
        report |= metrics | {"verdict": Verdict(int(metrics["verdict"])).name.lower()}
        report["precision"] = read_json(scored / "manifest.json")["precision"]
        (context.dir / "verdict.json").write_text(json.dumps(report, indent=2))
        return metrics

    def conclusion(self, metrics: Metrics) -> Conclusion:
        verdict = Verdict(int(metrics["verdict"]))
        why = "{score:.1f} against a published {reference:.1f}, with the threshold {threshold:.1f}"
        if "lost" in metrics:
            why = "{lost:.0f} answers lost and {gained:.0f} gained (p = {p_value:.2g}), "
            why += "a drop of {drop:.1f} points and at most {drop_at_most:.1f}"
        text = f"{verdict.name.lower()}: {why}, on {{problems:.0f}} problems".format(**metrics)
        return Conclusion(text, verdict is Verdict.FAIL)

    def _reference(self, setup: Setup) -> Reference | None:
        ours = setup.scoring.score_name, setup.formats.get("expert", "bf16")
        found = next((r for r in self.references if (r.protocol, r.experts) == ours), None)
        is_own_set = (
            found and ours[0].startswith("gsm8k") and setup.scoring.fingerprint() != PUBLISHED
        )
        return None if is_own_set else found

    def _pair(self, rows: Rows, baseline: Rows, folder: Path) -> Metrics:
        pairs = [(baseline[prompt], row) for prompt, row in rows.items() if prompt in baseline]
        if len(pairs) < min(len(rows), len(baseline)):
            raise InputError(f"gate.baseline has other problems: only {len(pairs)} prompts agree")
        flips = [
            {key: now[key] for key in ("doc_id", "question", "answer", "completion")}
            | {"flip": "gained" if now[self.match] else "lost", "baseline": was["completion"]}
            for was, now in pairs
            if was[self.match] != now[self.match]
        ]
        (folder / "flipped.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in flips))
        lost = sum(row["flip"] == "lost" for row in flips)
        metrics = against_baseline(lost, len(flips) - lost, len(pairs), self.tolerance)
        return metrics | {"problems": len(pairs)}


def _read(samples: Path) -> Rows:
    rows = {}
    for where, line in read_lines(samples):
        try:
            row = json.loads(line)
            if any(row[match] not in (0, 1) for match in MATCHES):
                raise ValueError
            rows[row["prompt_hash"]] = row | {key: row[key] for key in ("question", "completion")}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{where}: not a row that the gsm8k stage wrote") from None
    if not rows:
        raise InputError(f"{samples} has no rows")
    return rows
