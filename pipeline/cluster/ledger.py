"""Which SLURM jobs each sweep of a workdir waits for."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from bringup.errors import InputError

VERSION = 1


class Entry(NamedTuple):
    task: str
    job_id: str
    folder: str
    owner: str  # the sweep that submitted it
    attempt: str  # of the sweep that waits for it


class Ledger:
    """One line for each job, written as soon as it is submitted."""

    def __init__(self, folder: Path) -> None:
        self.sweep, self._file = folder.name, folder / "jobs.jsonl"
        self._withdrawn = folder / "cancelled"

    def add(self, entry: Entry) -> None:
        self._withdrawn.unlink(missing_ok=True)
        with self._file.open("a") as file:
            file.write(json.dumps({"version": VERSION, **entry._asdict()}) + "\n")

    def withdraw(self) -> None:
        self._withdrawn.touch()

    def wanted(self) -> list[Entry]:
        return [] if self._withdrawn.exists() else self.entries()

    def entries(self) -> list[Entry]:
        """The latest for each task."""
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        rows = [require_version(json.loads(line), self._file) for line in lines]
        return list({row["task"]: Entry(**row) for row in rows}.values())


def require_version(row: dict[str, Any], file: Path) -> dict[str, Any]:
    if row.pop("version") > VERSION:
        raise InputError(f"{file} is from a newer bringup; upgrade or change workdir")
    return row


def ledgers(workdir: Path) -> list[Ledger]:
    """Oldest first."""
    files = sorted(workdir.glob("sweeps/*/jobs.jsonl"), key=lambda file: file.stat().st_mtime)
    return [Ledger(file.parent) for file in files]


def every_entry(workdir: Path) -> list[Entry]:
    return [entry for ledger in ledgers(workdir) for entry in ledger.entries()]
