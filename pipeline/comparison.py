"""Members side by side: a self-contained HTML report, and a Markdown table."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import geometric_mean
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, Template

from bringup.pipeline.report import number
from bringup.pipeline.sweep import Member

COMPARED = {
    "bench": ("output_throughput", "median_ttft_ms", "median_tpot_ms"),
    "gsm8k": ("strict_match", "flexible_extract"),
    "place": ("held_out_balance",),
    "convert": ("output_gb", "relative_error"),
}
Series = dict[str, list[tuple[float, float]]]  # points, by member


class Value(NamedTuple):
    value: float
    noise: float | None  # half the range of a benchmark's repeats, or a score's 95% interval


class Cell(NamedTuple):
    text: str
    change: str = ""
    within_noise: bool = False

    def __str__(self) -> str:
        note = self.change + ", within noise" * self.within_noise
        return f"{self.text} ({note})" if note else self.text


class Chart(NamedTuple):
    title: str
    x: str
    y: str
    series: Series
    log_x: bool = False


def markdown(members: Sequence[Member], baseline: Member) -> str:
    names, rows = _table(members, baseline)
    lines = [["member", *names], ["---"] * (1 + len(names))]
    for member, cells in rows.items():
        title = re.sub(r"[^\w\s=.,/-]", r"\\\g<0>", _title(member, baseline, members))
        lines.append([" ".join(title.split()), *map(str, cells)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def html(members: Sequence[Member], baseline: Member) -> str:
    names, rows = _table(members, baseline)
    spans = {
        step.key: (step.name, member.title, step.manifest)
        for member in reversed(members)
        for step in member.plan.steps
        if step.manifest
    }
    return _template().render(
        members=members,
        titles={member: _title(member, baseline, members) for member in members},
        names=names,
        rows=rows,
        charts=[chart for chart in _charts(members) if chart.series],
        balances=_balances(members),
        spans=sorted(spans.values(), key=lambda span: span[2].began),
    )


@cache
def _template() -> Template:
    templates = Environment(loader=PackageLoader("bringup.pipeline", "."), autoescape=True)
    templates.filters |= {"number": number, "log2": math.log2}
    return templates.get_template("report.html.jinja")


def _title(member: Member, baseline: Member, members: Sequence[Member]) -> str:
    steps = member.plan.steps
    notes = {
        "baseline": member is baseline and len(members) > 1,
        "random weights": member.plan.setup.random_weights,
        "unfinished": bool(member.plan.pending) or any(s.status == "failed" for s in steps),
    } | {f"failed {s.name}": s.conclusion.fails_run for s in steps if s.conclusion}
    return ", ".join([member.title, *(note for note, holds in notes.items() if holds)])


def _metrics(member: Member, stage: str) -> dict[str, float]:
    return step.metrics if (step := member.step(stage)) else {}


def _values(member: Member) -> dict[str, Value]:
    values = {}
    for stage, names in COMPARED.items():
        if step := member.step(stage):
            for name in filter(step.metrics.__contains__, names):
                value = Value(step.metrics[name], _noise(member, stage, name))
                values[f"{step.stage.label() or stage}/{name}"] = value
    return values


def _noise(member: Member, stage: str, name: str) -> float | None:
    metrics = _metrics(member, stage)
    if stage == "gsm8k":  # Agresti and Coull's, which is not 0 at a score of 0 or 1
        share = (metrics[name] * metrics["problems"] + 2) / (count := metrics["problems"] + 4)
        return 1.96 * math.sqrt(share * (1 - share) / count)
    spread = metrics.get(f"{name}_spread")  # 0 after a single run, which shows no noise
    return metrics[name] * spread / 2 if spread else None


def _table(
    members: Sequence[Member], baseline: Member
) -> tuple[list[str], dict[Member, list[Cell]]]:
    values, before = {member: _values(member) for member in members}, _values(baseline)
    names = [*dict.fromkeys(name for own in values.values() for name in own)]
    return names, {
        member: [_cell(own.get(n), None if member is baseline else before.get(n)) for n in names]
        for member, own in values.items()
    }


def _cell(after: Value | None, before: Value | None) -> Cell:
    if after is None:
        return Cell("")
    text = number(after.value) + (f" ± {number(after.noise, 2)}" if after.noise else "")
    if before is None or not before.value:
        return Cell(text)
    noise = math.hypot(after.noise, before.noise) if after.noise and before.noise else -1
    change = after.value - before.value
    return Cell(text, f"{change / before.value:+.1%}", abs(change) <= noise)


def _charts(members: Sequence[Member]) -> list[Chart]:
    speed: Series = {}
    tuning: Series = {}
    errors: Series = {}
    for member in members:
        bench = _metrics(member, "bench")
        prefixes = [k.removesuffix("median_tpot_ms") for k in bench if k.endswith("median_tpot_ms")]
        if points := [
            (1000 / tpot, bench[f"{prefix}output_throughput"] / member.config.ranks)
            for prefix in prefixes
            if (tpot := bench[f"{prefix}median_tpot_ms"])
        ]:
            speed[member.title] = points
        if points := _tuning_gains(_metrics(member, "tune")):
            tuning[member.title] = points
        if points := [
            (float(layer[1]), error)
            for name, error in _metrics(member, "convert").items()
            if (layer := re.fullmatch(r"relative_error/model\..*?(\d+)", name))
        ]:
            errors[member.title] = sorted(points)
    per = "GPU" if members[0].plan.setup.device == "cuda" else "CPU rank"
    return [
        Chart("Throughput against speed", "tokens/s per user", f"output tokens/s per {per}", speed),
        Chart("Tuning gains", "tokens", "default time over tuned, mean of ops", tuning, log_x=True),
        Chart("Quantisation error", "layer", "relative error of the weights", errors),
    ]


def _tuning_gains(metrics: dict[str, float]) -> list[tuple[float, float]]:
    gains = defaultdict(list)
    for name, default in metrics.items():
        if found := re.fullmatch(r"(.*\.(\d+))\.default_us", name):
            gains[float(found[2])].append(default / metrics[f"{found[1]}.tuned_us"])
    return sorted((tokens, geometric_mean(each)) for tokens, each in gains.items())


def _balances(members: Sequence[Member]) -> dict[str, dict[str, tuple[float, float]]]:
    """By member and kind, without EPLB and with it. Held-out tokens come before recorded ones."""
    found: dict[str, dict[str, tuple[float, float]]] = {}
    for member in members:
        place = _metrics(member, "place")
        tokens = "held_out" if "held_out_balance" in place else "recorded"
        for kind, label in ("balance", "mean layer"), ("worst_layer", "worst layer"):
            if (name := f"{tokens}_{kind}") in place:
                pair = place[f"{name}_no_eplb"], place[name]
                found.setdefault(member.title, {})[f"{label}, {tokens.replace('_', '-')}"] = pair
    return found
