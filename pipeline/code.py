"""A copy of this package for jobs to run, so that editing the checkout cannot change them."""

import os
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import bringup
from bringup.pipeline.store import digest


class Code:
    """The package's files, as they were at one moment."""

    def __init__(self, workdir: Path) -> None:
        package = Path(bringup.__file__).parent
        parts = [part for part in package.iterdir() if part.name != "__pycache__"]
        found = [file for part in parts for file in (part, *part.rglob("[!.]*"))]
        self._files = {
            str(file.relative_to(package)): file.read_bytes()
            for file in sorted(found)
            if file.is_file() and file.suffix != ".pyc"
        }
        self.folder = workdir / "code" / self.hash("")[:12]  # to put on the import path

    def hash(self, *prefixes: str) -> str:
        chosen = {name: data for name, data in self._files.items() if name.startswith(prefixes)}
        return digest({name: sha256(data).hexdigest() for name, data in chosen.items()})

    def save(self) -> None:
        if self.folder.exists():
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=self.folder.parent) as scratch:
            for name, data in self._files.items():
                (file := Path(scratch, "copy/bringup", name)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                file.write_bytes(data)
            with suppress(OSError):  # another launcher was first
                Path(scratch, "copy").rename(self.folder)


def import_from(copy: Path) -> None:
    """For the processes that this one starts."""
    paths = filter(None, [str(copy), os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONSAFEPATH="1")
