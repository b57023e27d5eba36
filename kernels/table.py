"""Launch settings that tuning found, by kernel shape and token count."""

import json
from bisect import bisect_left
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from bringup.errors import InputError

Settings = dict[str, int]
TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
VERSION = 1


@dataclass(frozen=True)
class Table:
    entries: dict[str, dict[int, Settings]] = field(default_factory=dict)
    gpu: str = ""
    triton: str = ""
    version: int = VERSION

    def settings(self, key: str, tokens: int) -> Settings | None:
        """Those tuned for the next of `TOKEN_COUNTS` up, or for the last."""
        count = TOKEN_COUNTS[bisect_left(TOKEN_COUNTS, tokens, hi=len(TOKEN_COUNTS) - 1)]
        return self.entries.get(key, {}).get(count)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: Path) -> "Table":
        try:
            table = TypeAdapter(cls).validate_json(path.read_text(encoding="utf-8-sig"))
        except ValidationError as error:
            raise InputError(f"{path} is not a launch table: {error.errors()[0]['msg']}") from None
        if table.version > VERSION:
            raise InputError(f"{path} is a version {table.version} table, from a newer bringup")
        return table
