"""A copy of this package and its plug-ins for jobs to run, so that no edit can change them."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import bringup
from bringup.pipeline.store import digest
from bringup.runtime.plugins import CONF, GROUPS, Plugin, installed, plugins


class Code:
    """The packages' files, as they were at one moment, by their places on the import path."""

    def __init__(self, workdir: Path) -> None:
        ours = Path(bringup.__file__).parent
        packages = {(ours.parent, ours), *(plugin.package() for plugin in installed())}
        self._files = {
            str(file.relative_to(root)): file.read_bytes()
            for root, package in packages
            for file in _files_of(package)
        }
        self._files |= _entry_points()
        self.folder = workdir / "code" / self.hash("")[:12]  # to put on the import path

    def hash(self, *prefixes: str, but: tuple[str, ...] = ()) -> str:
        names = (n for n in self._files if n.startswith(prefixes) and not n.startswith(but))
        return digest({name: sha256(self._files[name]).hexdigest() for name in names})

    def hash_of(self, plugin: Plugin) -> str:
        """Of its whole package but for the recipes, whose values are in the keys anyway."""
        root, package = plugin.package()
        recipes = (each.entry.module.replace(".", "/") + "/" for each in plugins(CONF).values())
        prefix = str(package.relative_to(root)) + "/" * package.is_dir()
        return self.hash(prefix, but=tuple(each for each in recipes if each != prefix))

    def save(self) -> None:
        if self.folder.exists():
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.folder.parent) as scratch:
            for name, data in self._files.items():
                (file := Path(scratch, "copy", name)).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
            with suppress(OSError):  # another launcher was first
                Path(scratch, "copy").rename(self.folder)


def _files_of(package: Path) -> list[Path]:
    # `rglob` follows no links, and the parts of our own package are links in a checkout.
    parts = [part for part in package.glob("[!.]*") if part.name != "__pycache__"]
    found = [package, *(file for part in parts for file in (part, *part.rglob("[!.]*")))]
    return [file for file in found if file.is_file() and file.suffix != ".pyc"]


def _entry_points() -> Iterator[tuple[str, bytes]]:
    """Metadata by which jobs find the copies, whatever their own Python has installed."""
    for name in {plugin.distribution for plugin in installed()}:
        entries = [plugin.entry for plugin in installed() if plugin.distribution == name]
        lines: list[str] = []
        for group in GROUPS:
            lines += f"[{group}]", *(f"{e.name} = {e.value}" for e in entries if e.group == group)
        folder = f"{re.sub(r'[-_.]+', '_', name)}-0.dist-info"
        yield f"{folder}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n".encode()
        yield f"{folder}/entry_points.txt", "\n".join(lines).encode()


def import_from(copy: Path) -> None:
    """For the processes that this one starts."""
    paths = filter(None, [str(copy), os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONSAFEPATH="1")
