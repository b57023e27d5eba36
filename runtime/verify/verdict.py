"""How much error is honest, and where there first is more. Imports no torch."""

from collections.abc import Iterator, Mapping
from itertools import count, takewhile

Figures = Mapping[str, float]  # by `NAME`, or `NAME/LAYER`; limits by `limit/NAME`

# A layer's blocks in the order in which they run. `routing` is the share of choices that differ.
BLOCKS = {
    "mixer_norm": "the norm before the mixer",
    "mixer": "the mixer",
    "experts_norm": "the norm before the experts",
    "routing": "the router",
    "experts": "the experts",
}
# Of a block's relative error, by the coarsest rounding in it. Each is at least twice the largest
# honest error that was measured, and docs/verify.md has those.
LIMITS = {"float32": 1e-3, "bf16": 0.06, "fp8": 0.3, "nvfp4": 0.45, "mxfp4": 0.45}


def limits(roundings: Mapping[str, str], least: str) -> dict[str, float]:
    """`roundings` are keys of LIMITS by weight kind, and `least` is that of all arithmetic."""

    def of(*kinds: str) -> float:
        return max(LIMITS[name] for name in (least, *(roundings.get(k, least) for k in kinds)))

    plain = LIMITS[least] / 3  # for one operation on unquantised weights
    return {
        **dict.fromkeys(("embedding", "mixer_norm", "experts_norm"), plain),
        "mixer": of("projection"),
        "routing": 0.1,
        "experts": of("projection", "expert"),
        "head": plain if roundings.get("head", "bf16") == "bf16" else of("head"),
        "kl": 1.0,  # nats; only for errors that each stay within their limit, and add up
    }


def layers(figures: Figures) -> Iterator[int]:
    return takewhile(lambda layer: f"mixer/{layer}" in figures, count())


def divergences(figures: Figures) -> list[str]:
    """The names of the figures that are over their limits, in the model's order."""
    inner = (f"{block}/{layer}" for layer in layers(figures) for block in BLOCKS)
    names = (name for name in ("embedding", *inner, "head", "kl") if name in figures)
    return [name for name in names if not figures[name] <= _limit(figures, name)]


def explain(figures: Figures, name: str) -> str:
    block, _, layer = name.partition("/")
    places = {"embedding": "the embedding", "head": "the final norm or the head"}
    where = f"layer {layer}, {BLOCKS[block]}" if layer else places.get(name, "no single block")
    what = {"routing": "a share of other choices", "kl": "a KL"}.get(block, "an error")
    return f"{where}: {what} of {figures[name]:.3g}, over {_limit(figures, name):.3g}"


def table(figures: Figures) -> str:
    over = divergences(figures)

    def cell(name: str) -> str:
        return f"{figures[name]:.3g}{'!' * (name in over)}" if name in figures else "-"

    columns = *BLOCKS, "stream"
    rows = [("layer", *columns), ("limit", *(cell(f"limit/{name}") for name in columns))]
    rows += [(str(n), *(cell(f"{name}/{n}") for name in columns)) for n in layers(figures)]
    rows += [(), ("", "found", "limit")]
    rows += [(name, cell(name), cell(f"limit/{name}")) for name in ("embedding", "head", "kl")]
    return "".join("".join(f"{text:14}" for text in row).rstrip() + "\n" for row in rows)


def _limit(figures: Figures, name: str) -> float:
    return figures[f"limit/{name.partition('/')[0]}"]
