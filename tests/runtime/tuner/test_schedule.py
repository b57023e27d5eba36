"""Real worker processes, with made-up times."""

import pickle
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import psutil
import pytest

from bringup.errors import InputError
from bringup.pipeline.job import is_alive
from bringup.runtime.processes import python_command
from bringup.runtime.tuner.schedule import tune
from bringup.runtime.tuner.worker import Limits, OutOfTime, Worker
from tests.fake_gpu import COUNTS, DEFAULT, KEYS, SPACE, FakeGpu, best, cost
from tests.pipeline.launcher import wait_for

BUDGET, HANG = 10_000, 30
ALL = [(key, n, best(n), cost(DEFAULT, n), cost(best(n), n), True) for key in KEYS for n in COUNTS]


def tuned(fake, gpus="0", counts=COUNTS, progress=lambda done, total: None):
    limits = Limits(BUDGET, HANG, fake.clock)
    with ExitStack() as stack:
        workers = [Worker(fake, gpu, limits) for gpu in gpus]
        for worker in workers:
            stack.callback(worker.stop)
        return tune(workers, counts, fake.folder / "journal", progress)


def main():
    tuned(pickle.load(sys.stdin.buffer))


def test_every_gpu_takes_searches_and_together_they_find_the_best(tmp_path):
    told = []
    results = tuned(fake := FakeGpu(tmp_path), "012", progress=lambda *now: told.append(now))
    assert (results.found, results.untuned, results.skipped) == (ALL, [], [])
    pids, gpus = ({call[part] for call in fake.calls()} for part in (0, 1))
    assert gpus == {"0", "1", "2"} and len(pids) == 3 and not any(map(psutil.pid_exists, pids))
    assert told == [(done, 16) for done in range(1, 17)]


def test_a_search_starts_from_what_won_at_the_count_before(tmp_path):
    tuned(fake := FakeGpu(tmp_path), counts=(2, 4))
    assert {call[3] for call in fake.calls()} == {2, 4}
    assert [call[-1] for call in fake.calls() if call[3] == 4][:2] == [DEFAULT, best(2)]


def test_bad_candidates_are_recorded_once_and_the_search_goes_on(tmp_path):
    mishaps = {
        ("time", None, 8, 1): "no build",
        ("time", None, 32, 1): "fault",
        ("time", None, 4, 2): "crash",
        ("time", None, 4, 4): HANG,
        ("prepare", None, 4, 8): "crash",
        ("prepare", None, 32, 8): "too large",
        ("is_right", 2, 16, 2): "wrong",
    }
    results = tuned(fake := FakeGpu(tmp_path, mishaps, keys=KEYS[:1]))
    assert [each.settings for each in results.found] == [best(1), best(1), best(4), best(8)]
    assert sorted((*each.settings.values(), each.kind, each.cause) for each in results.skipped) == [
        (4, 2, "fault", "killed by SIGKILL (out of memory?)"),
        (4, 4, "hang", "no answer in 30 s"),
        (4, 8, "fault", "killed by SIGKILL (out of memory?)"),
        (8, 1, "unusable", "ptxas failed"),
        (16, 2, "wrong", "its output is not the reference's"),
        (32, 1, "fault", "RuntimeError: an illegal memory access was encountered"),
    ]
    # The compiler's crash costs two processes: one for the batch, and one to find its cause.
    assert len({call[0] for call in fake.calls()}) == 1 + 3 + 2
    assert ["time", {"keys_per_warp": 32, "warps": 8}] not in [call[-2:] for call in fake.calls()]


def test_a_killed_search_leaves_no_worker_and_resumes(tmp_path):
    faulty = {("time", None, 32, 1): "fault"}
    first = FakeGpu(tmp_path, faulty | {("time", 4, 16, 4): "kill the job"})
    command, environment = python_command("tests.runtime.tuner.test_schedule")
    ended = subprocess.run(command, input=pickle.dumps(first), env=environment)
    assert ended.returncode == -signal.SIGKILL
    earlier = first.calls()
    wait_for(
        lambda: not any(p.pid == earlier[-1][0] and is_alive(p) for p in psutil.process_iter())
    )

    results = tuned(FakeGpu(tmp_path, faulty))
    assert results.found == ALL and [each.kind for each in results.skipped] == ["fault"] * 2
    later = first.calls()[len(earlier) :]
    assert later[0][2:4] == [KEYS[0], 4] and len({call[0] for call in later}) == 1


def test_the_budget_ends_even_a_search_that_is_under_way(tmp_path):
    results = tuned(FakeGpu(tmp_path, {("time", 4, 16, 4): BUDGET}))
    assert results.found == [(*each[:-1], False) for each in ALL if each[1] < 4]
    assert [case.tokens for case in results.untuned] == [4, 8, 4, 8] and not results.skipped


def test_a_budget_can_end_before_the_first_worker_is_ready(tmp_path):
    worker = Worker(FakeGpu(tmp_path), "0", Limits(0, HANG))
    with pytest.raises(OutOfTime):
        tune([worker], COUNTS, tmp_path / "journal", print)
    worker.stop()


def test_an_op_that_is_always_wrong_fails_and_is_tried_again_next_time(tmp_path):
    wrong = {("is_right", 2, a, b): "wrong" for a in SPACE["keys_per_warp"] for b in SPACE["warps"]}
    with pytest.raises(RuntimeError, match=r"heads=1 at 2 tokens\. The default: its output is not"):
        tuned(FakeGpu(tmp_path, wrong))
    assert tuned(FakeGpu(tmp_path)).found == ALL


def refuse():
    raise InputError("sizes must divide by 128")


@pytest.mark.parametrize(
    ("load", "kind", "cause"),
    [
        (partial(__import__, "an_absent_engine"), RuntimeError, "did not start: ModuleNotFound"),
        (partial(sys.exit, 3), RuntimeError, "did not start: exit status 3"),
        (refuse, InputError, "divide by 128"),
    ],
)
def test_a_worker_that_cannot_load_says_why(load, kind, cause):
    with pytest.raises(kind, match=cause):
        Worker(load, "0", Limits(BUDGET, HANG)).survey()
