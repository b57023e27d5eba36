"""Deals the searches out to workers: a quick pass over all, then a wider one while time lasts."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from bringup.kernels.search import Case, search
from bringup.runtime.config import Progress
from bringup.runtime.tuner.guard import GuardedTimer
from bringup.runtime.tuner.journal import Found, Journal, Skipped
from bringup.runtime.tuner.worker import OutOfTime, Survey, Worker

HINTS = 2, 7  # winners at other token counts that a search starts from, in each pass


class Results(NamedTuple):
    survey: Survey
    found: list[Found]  # by op, then by token count
    untuned: list[Case]  # for want of time
    skipped: list[Skipped]


def tune(
    workers: Sequence[Worker], token_counts: Collection[int], path: Path, progress: Progress
) -> Results:
    """Goes on from the journal at `path`. Raises `OutOfTime` only if no search could begin."""
    survey = workers[0].survey()
    journal = Journal(path, survey.gpu, survey.triton)
    cases = [case for case in survey.cases if case.tokens in token_counts]
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(case: Case, refine: bool) -> None:
        held = journal.found.get(case[:2])
        if held and (held.refined or not refine):
            return
        worker = idle.get()
        try:
            timer, hints = GuardedTimer(case, worker, journal), journal.hints(case, HINTS[refine])
            outcome = search(case, timer, hints, held.settings if held else None)
        finally:
            idle.put(worker)
        if outcome is None:
            cause = journal.why_skipped(case, case.default)
            raise _NothingWorks(
                f"no settings work for {case.key} at {case.tokens} tokens. "
                f"The default: {cause.cause if cause else 'it does not run'}"
            )
        journal.add_outcome(case, outcome, refine)

    # Small counts go first, since decoding needs them and each leads to the next.
    passes = (sorted(cases, key=lambda case: case.tokens), False), (cases, True)
    try:
        with ThreadPoolExecutor(len(workers)) as pool, suppress(OutOfTime):
            try:
                for order, refine in passes:
                    ended = pool.map(partial(run, refine=refine), order)
                    for done, _ in enumerate(ended, start=1):
                        progress(done + refine * len(cases), 2 * len(cases))
            finally:
                for worker in workers:
                    worker.limits.cancelled.set()
    except _NothingWorks as error:
        path.unlink()  # or the next attempt would skip them all untried, whatever was mended
        raise RuntimeError(error) from None
    found = [journal.found[case[:2]] for case in cases if case[:2] in journal.found]
    untuned = [case for case in cases if case[:2] not in journal.found]
    return Results(survey, found, untuned, journal.skipped)


class _NothingWorks(Exception):
    pass
