"""Launch settings that tuning found, by GPU, kernel source, shape, format and token count."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path

from pydantic import BaseModel, StrictInt, ValidationError

from bringup.errors import InputError

Settings = dict[str, int]
Space = Mapping[str, Sequence[int]]

TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
VERSION = 1
SHIPPED = Path(__file__).parent / "tables"
# By a key's first word. They are here so that a table can be checked without importing torch.
SPACES: dict[str, Space] = {
    "experts": {
        "block_m": (8, 16, 32, 64, 128),
        "up_block_n": (64, 128),
        "up_warps": (4, 8),
        "up_stages": (2, 3, 4, 6, 8),
        "down_block_n": (64, 128),
        "down_warps": (2, 4, 8),
        "down_stages": (2, 3, 4, 5),
    },
    "linear": {
        "block_m": (16, 32, 64, 128),
        "block_n": (32, 64, 128),
        "warps": (4, 8),
        "stages": (3, 4, 6, 8),
    },
    "delta_net": {"keys_per_warp": (4, 8, 16, 32), "warps": (1, 2, 4, 8)},
}
_SOURCES = (
    "delta_net/decode.py",
    "delta_net/step.py",
    "experts/gpu.py",
    "experts/grouping.py",
    "gemm/*.py",
    "linear/gpu.py",
    "tiles.py",
)


@cache
def kernel_source() -> str:
    """A hash of the kernels that have launch settings."""
    files = (file for each in _SOURCES for file in sorted(Path(__file__).parent.glob(each)))
    return sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


class _Stored(BaseModel):
    version: StrictInt
    gpu: str
    triton: str
    source: str
    entries: dict[str, dict[int, dict[str, StrictInt]]]


@dataclass(frozen=True)
class Table:
    entries: dict[str, dict[int, Settings]] = field(default_factory=dict)
    gpu: str = ""
    triton: str = ""
    source: str = field(default_factory=kernel_source)
    used: set[str] = field(default_factory=set, compare=False)  # the keys that gave settings

    def settings(self, key: str, tokens: int) -> Settings | None:
        """Those tuned for the next of `TOKEN_COUNTS` up, or for the last."""
        count = TOKEN_COUNTS[bisect_left(TOKEN_COUNTS, tokens, hi=len(TOKEN_COUNTS) - 1)]
        if found := self.entries.get(key, {}).get(count):
            self.used.add(key)
        return found

    def save(self, path: Path) -> None:
        stored = _Stored.model_validate({"version": VERSION, **vars(self)})
        path.write_text(stored.model_dump_json(indent=1))

    @classmethod
    def load(cls, path: Path) -> "Table":
        try:
            document = json.loads(path.read_text(encoding="utf-8-sig"))
            if isinstance(document, dict) and document.get("version", VERSION) != VERSION:
                raise ValueError(
                    f"its version is {document['version']!r}, not {VERSION}; tune again"
                )
            stored = _Stored.model_validate(document)
            for key, counts in stored.entries.items():
                # Other kernels had other spaces, and their table is never used.
                if stored.source == kernel_source():
                    _check(key, counts)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
            raise InputError(f"{path} is not a launch table: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a launch table: {error}") from None
        return cls(stored.entries, stored.gpu, stored.triton, stored.source)


def _check(key: str, counts: dict[int, Settings]) -> None:
    """Settings outside a kernel's space could leave its output unwritten, with no error."""
    if not (space := SPACES.get(key.partition(" ")[0])):
        raise ValueError(f"{key!r} is none of the ops {', '.join(SPACES)}")
    for tokens, settings in counts.items():
        if tokens not in TOKEN_COUNTS:
            raise ValueError(f"{key} has {tokens} tokens, which is not one of {TOKEN_COUNTS}")
        if settings.keys() != space.keys():
            raise ValueError(f"{key} at {tokens} tokens must set {', '.join(space)}")
        for name, value in settings.items():
            if value not in space[name]:
                raise ValueError(f"{key} at {tokens} tokens has {name}={value}, not {space[name]}")


def load_current(path: Path) -> Table:
    if (table := Table.load(path)).source != kernel_source():
        raise InputError(f"{path} was tuned for another version of the kernels; tune again")
    return table


class Choice:
    """The table that a GPU runs with: a file's, the "shipped" ones together, or the "defaults"."""

    def __init__(self, wanted: str, gpu: str, triton: str) -> None:
        self._files: dict[Path, Table] = {}
        if wanted == "shipped":
            shipped = {path: Table.load(path) for path in sorted(SHIPPED.glob("*.json"))}
            for path, table in sorted(shipped.items(), key=lambda each: each[1].triton != triton):
                if (table.gpu, table.source) == (gpu, kernel_source()):
                    self._files[path] = table
        elif wanted != "defaults":
            path = Path(wanted).expanduser()
            self._files[path] = table = load_current(path)
            if table.gpu != gpu:
                raise InputError(f"{path} was tuned on {table.gpu}, and this GPU is {gpu}")
        # The first file that has a key gives it.
        self._homes = {k: p for p, each in reversed(self._files.items()) for k in each.entries}
        entries = {key: self._files[path].entries[key] for key, path in self._homes.items()}
        self.table = Table(entries, gpu, triton)

    def report(self) -> str:
        """Which files have given settings so far."""
        names = []
        for path in sorted({self._homes[key] for key in self.table.used}):
            then, now = self._files[path].triton, self.table.triton
            notice = f" (tuned with Triton {then}, so it may not be the best for {now})"
            names.append(f"{path}{notice * (then != now)}")
        return ", ".join(names) or "defaults"
