"""Results, each in a folder named by its key, and the content hashes that keys are made of."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from bringup.errors import InputError

T = TypeVar("T")
MANIFEST = "manifest.json"
VERSION = 1
LARGE_FILE = 2**24  # smaller files are hashed on every run


def digest(value: Any) -> str:
    """Of JSON values and dataclasses."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=asdict).encode()).hexdigest()


@contextmanager
def writing(place: Path | None) -> Iterator[None]:
    """The error of a write to a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"cannot write to {place}: {error.strerror}. Finished stages stay cached"
        ) from None


@contextmanager
def locked(file: Path, wait: bool = True) -> Iterator[None]:
    """The kernel frees the lock however its holder dies."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w") as handle:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@dataclass(frozen=True)
class Manifest:
    metrics: dict[str, float]
    seconds: float
    files: dict[str, int]  # their sizes
    precision: dict[str, str] = field(default_factory=dict)  # of the engine that made it, if any
    began: float = 0.0  # in seconds since the epoch
    machine: dict[str, str] = field(default_factory=dict)  # its hardware, libraries and job
    version: int = VERSION

    @property
    def ended(self) -> float:
        return self.began + self.seconds


@dataclass(frozen=True)
class Result:
    """A folder that is whole or absent. Hold `lock` from `begin` to `publish` or `discard`."""

    dir: Path
    resumable: bool = False  # an unfinished folder is then kept for the next attempt

    @property
    def lock(self) -> Path:
        return self.dir.with_name(f".{self.dir.name}.lock")

    @property
    def scratch(self) -> Path:
        return self.dir.with_name(f".{self.dir.name}.partial")

    def read(self) -> Manifest | None:
        """None if the result is absent, or has lost or changed the size of a file."""
        try:
            stored = json.loads((self.dir / MANIFEST).read_text())
            if stored["version"] > VERSION:
                raise InputError(f"{self.dir} is from a newer bringup; upgrade or change workdir")
            manifest = Manifest(**stored)
            sizes = {name: (self.dir / name).stat().st_size for name in manifest.files}
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return manifest if sizes == manifest.files else None

    def begin(self) -> Path:
        self.discard()
        self.scratch.mkdir(parents=True, exist_ok=True)
        return self.scratch

    def publish(self, manifest: Manifest) -> None:
        """Fills in its files."""
        (self.scratch / MANIFEST).unlink(missing_ok=True)  # if copied from another result
        files = sorted(file for file in self.scratch.rglob("*") if file.is_file())
        sizes = {str(file.relative_to(self.scratch)): file.stat().st_size for file in files}
        content = asdict(manifest) | {"files": sizes}
        (self.scratch / MANIFEST).write_text(json.dumps(content, indent=1))
        shutil.rmtree(self.dir, ignore_errors=True)  # a damaged or forced predecessor
        self.scratch.rename(self.dir)

    def discard(self) -> None:
        if not self.resumable:
            shutil.rmtree(self.scratch, ignore_errors=True)


class Store:
    def __init__(self, workdir: Path, read_only: bool = False) -> None:
        self.workdir = workdir
        self.read_only = read_only
        self._remembered: dict[str, Any] = {}

    def remember(self, key: object, find: Callable[[], T]) -> T:
        """What the members of a sweep have in common is looked up once."""
        if (name := digest(key)) not in self._remembered:
            self._remembered[name] = find()
        return self._remembered[name]

    def result(self, stage: str, key: str, resumable: bool = False) -> Result:
        return Result(self.workdir / "artifacts" / stage / key[:12], resumable)

    def once(self, name: str, check: Callable[[], None]) -> None:
        """Runs a slow check, unless it has passed under this name before."""
        passed = self.workdir / "checks" / name
        if not passed.exists():
            check()
            if not self.read_only:
                passed.parent.mkdir(parents=True, exist_ok=True)
                passed.touch()

    def content(self, path: Path) -> str:
        """The hash of a file, or of the visible files directly in a folder."""
        if not path.is_dir():
            return self._hash(path)
        return self.contents(file for file in path.glob("[!.]*") if file.is_file())

    def contents(self, files: Iterable[Path]) -> str:
        files = list(files)
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(self._hash, files)
            return digest(sorted(zip((file.name for file in files), hashes, strict=True)))

    def _hash(self, file: Path) -> str:
        try:
            stat = file.stat()
            # No write can leave ctime as it was, even one that restores mtime.
            state = str(file.resolve()), stat.st_ino, stat.st_size, stat.st_ctime_ns
            memo = self.workdir / "hashes" / digest(state)
            with suppress(OSError):
                return memo.read_text()
            with file.open("rb") as handle:
                value = hashlib.file_digest(handle, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from None
        if stat.st_size >= LARGE_FILE and not self.read_only:
            memo.parent.mkdir(parents=True, exist_ok=True)
            draft = memo.with_suffix(f".{os.getpid()}{file.name}")
            draft.write_text(value)
            draft.replace(memo)
        return value
