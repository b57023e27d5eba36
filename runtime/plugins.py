"""What other installed packages add through entry points. Only `load` imports any of them."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bringup.errors import InputError

FAMILY, STAGE, CONF = GROUPS = "bringup.families", "bringup.stages", "bringup.conf"


@dataclass(frozen=True)
class Plugin:
    entry: metadata.EntryPoint
    distribution: str  # as pip knows it

    def error(self, fault: str) -> InputError:
        return InputError(
            f"the plug-in {self.entry.name} = {self.entry.value} in [{self.entry.group}] {fault}. "
            f"Mend or uninstall {self.distribution}"
        )

    @contextmanager
    def blamed(self, fault: str) -> Iterator[None]:
        """Names the plug-in in any error that its code did not mean to raise."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise self.error(f"{fault} ({type(error).__name__}: {cause})") from error

    def load(self) -> Any:
        had_torch = "torch" in sys.modules
        with self.blamed("cannot be imported"):
            loaded = self.entry.load()
        if "torch" in sys.modules and not had_torch:
            raise self.error("imports torch, which would slow every launch; do so inside `run`")
        return loaded

    def package(self) -> tuple[Path, Path]:
        """The folder on the import path, and the package or lone module in it that has the code."""
        with self.blamed("cannot be found"):
            parts = self.entry.module.split(".")
            for depth in range(1, len(parts) + 1):
                if (spec := find_spec(".".join(parts[:depth]))) is None:
                    break
                if spec.origin:  # or it is a namespace, which other distributions share
                    origin = Path(spec.origin)
                    path = origin.parent if spec.submodule_search_locations else origin
                    return path.parents[depth - 1], path
        raise self.error("cannot be found")

    def folder(self) -> Path:
        """The one that a `CONF` entry names."""
        folder = self.package()[0].joinpath(*self.entry.module.split("."))
        if not folder.is_dir():
            raise self.error("names no folder; is it missing from the package's data?")
        return folder


@cache
def installed() -> tuple[Plugin, ...]:
    entries = metadata.entry_points()
    ours = (entry for group in GROUPS for entry in entries.select(group=group))
    return tuple(Plugin(entry, entry.dist.name) for entry in ours if entry.dist)


def plugins(group: str, taken: Collection[str] = ()) -> dict[str, Plugin]:
    """By name. None may replace another, nor one of the names that bringup has `taken`."""
    found: dict[str, Plugin] = {}
    for plugin in (each for each in installed() if each.entry.group == group):
        if (name := plugin.entry.name) in taken or name in found:
            owner = found[name].distribution if name in found else "bringup"
            raise plugin.error(f"has a name that {owner} already uses")
        found[name] = plugin
    return found
