"""Default against tuned time for each token count: as metrics, as series and as a plot."""

import math
import statistics
from html import escape
from pathlib import Path

from bringup.pipeline.series import write_series
from bringup.pipeline.stage import Metrics
from bringup.runtime.tuner.schedule import Results

PLOT = "times.svg"
WIDTH, HEIGHT = 460, 280  # of one op's panel
COLOURS = {"default_us": "#999", "tuned_us": "#0b62c4"}
Lines = dict[str, dict[int, float]]  # microseconds by token count, default and tuned


def report(results: Results, folder: Path) -> Metrics:
    ops: dict[str, Lines] = {}
    for each in results.found:
        lines = ops.setdefault(each.key, {kind: {} for kind in COLOURS})
        for kind, times in lines.items():
            if us := getattr(each, kind):
                times[each.tokens] = us
    steps = sorted({each.tokens for each in results.found})
    metrics, series = Metrics(), {}
    for key, lines in ops.items():
        name = key.replace("=", "").replace(" ", "_")
        for kind, times in lines.items():
            metrics |= {f"{name}.{tokens}.{kind}": us for tokens, us in times.items()}
            series[f"{name}.{kind}"] = list(map(times.get, steps))
    write_series(folder, steps, series)
    (folder / PLOT).write_text(_plot(ops), "utf-8")
    gains = [each.default_us / each.tuned_us for each in results.found if each.default_us]
    return {
        "mean_speedup": statistics.geometric_mean(gains or [1]),
        "untuned": len(results.untuned),
        "refined": sum(each.refined for each in results.found),
        "skipped": len(results.skipped),
    } | metrics


def _plot(ops: dict[str, Lines]) -> str:
    panels = (
        f'<g transform="translate({WIDTH * (n % 2)} {HEIGHT * (n // 2)})">{_panel(*op)}</g>'
        for n, op in enumerate(ops.items())
    )
    size = f'width="{WIDTH * min(len(ops), 2)}" height="{HEIGHT * math.ceil(len(ops) / 2)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        f'<rect {size} fill="white"/>{"".join(panels)}</svg>\n'
    )


def _panel(key: str, lines: Lines) -> str:
    """Both axes are logarithmic, so an equal gain is an equal gap."""
    powers = [math.log2(us) for times in lines.values() for us in times.values()]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x(tokens: int) -> int:
        return round(60 + 31 * math.log2(tokens))

    def y(us: float) -> int:
        return round(230 - 180 * (math.log2(us) - low) / (high - low))

    parts = [f'<text x="60" y="20" font-weight="bold">{escape(key)}</text>']
    parts.append('<text x="246" y="265" text-anchor="middle">tokens</text>')
    for tokens in (4**power for power in range(7)):
        parts.append(f'<text x="{x(tokens)}" y="247" text-anchor="middle">{tokens}</text>')
    for us in (2**power for power in range(low, high + 1)):
        parts.append(f'<path d="M60 {y(us)}h372" stroke="#e4e4e4"/>')
        parts.append(f'<text x="54" y="{y(us) + 4}" text-anchor="end">{us:g} µs</text>')
    for n, (kind, times) in enumerate(lines.items()):
        colour, points = COLOURS[kind], [(x(tokens), y(us)) for tokens, us in times.items()]
        path = " ".join(f"{across},{down}" for across, down in points)
        parts.append(f'<text x="{60 + 60 * n}" y="38" fill="{colour}">{kind[:-3]}</text>')
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}"/>')
        parts += (f'<circle cx="{a}" cy="{b}" r="2.5" fill="{colour}"/>' for a, b in points)
    return "".join(parts)
