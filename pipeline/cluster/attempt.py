"""A SLURM sweep from its submission until it is reported, through any number of launchers."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import bringup
from bringup.errors import InputError
from bringup.pipeline.cluster.ledger import VERSION, Ledger, require_version
from bringup.pipeline.code import Code, import_from
from bringup.pipeline.config import Config
from bringup.pipeline.sweep import Member

FILE = "unreported.json"


@dataclass(frozen=True)
class Attempt:
    name: str
    code: str  # the folder of the copy that its jobs run
    force: list[str]
    stale: dict[str, float]  # when the results that it replaces began, by key

    @classmethod
    def of(cls, name: str, members: Sequence[Member]) -> Self:
        stale = {s.key: s.stale.began for m in members for s in m.plan.steps if s.stale}
        return cls(name, str(members[0].plan.code.folder), members[0].config.force, stale)

    @classmethod
    def read(cls, sweep: Path) -> Self | None:
        if not (file := sweep / FILE).exists():
            return None
        attempt = cls(**require_version(json.loads(file.read_text()), file))
        return attempt if attempt._jobs(sweep) else None  # sbatch may have refused the first

    def save(self, sweep: Path) -> None:
        draft = sweep / f".{self.name}"
        draft.write_text(json.dumps({"version": VERSION, **asdict(self)}))
        draft.replace(sweep / FILE)

    def switch_code(self, workdir: Path, arguments: Sequence[str]) -> None:
        """After an edit of the checkout, only the jobs' own code gives their keys."""
        copy, running = Path(self.code), Path(bringup.__file__).parents[1]
        if copy not in (Code(workdir).folder, running) and copy.exists():
            print(f"the code has changed; following the jobs with theirs, in {copy}", flush=True)
            import_from(copy)
            main = "from bringup.pipeline.cli import main; main()"
            os.execv(sys.executable, [sys.executable, "-c", main, *arguments])

    def unforced(self, config: Config) -> Config:
        if not set(config.force) <= set(self.force):
            raise InputError("this sweep is not yet reported; run it without force, or cancel it")
        return replace(config, force=[])

    def restore(self, members: Sequence[Member], sweep: Path) -> None:
        """Tells what it has made from what it found, and from what it has yet to replace."""
        jobs = self._jobs(sweep)
        for step in (step for member in members for step in member.plan.steps):
            if step.manifest and self.stale.get(step.key) == step.manifest.began:
                step.status, step.stale, step.manifest = "planned", step.manifest, None
            elif step.manifest and step.manifest.machine.get("slurm_job_id") in jobs:
                step.status = "done"

    def _jobs(self, sweep: Path) -> set[str]:
        return {entry.job_id for entry in Ledger(sweep).entries() if entry.attempt == self.name}


def end_attempt(sweep: Path) -> None:
    (sweep / FILE).unlink(missing_ok=True)
