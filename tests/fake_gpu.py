"""What a tuning worker loads in place of a GPU's ops: made-up times, and candidates that misbehave.

Time passes only when a candidate says so, through a file, so that no test depends on a real clock.
"""

import json
import os
import signal
import threading
from dataclasses import dataclass, field
from pathlib import Path

from bringup.kernels.search import Case, Unusable
from bringup.runtime.tuner.worker import Survey

SPACE = {"keys_per_warp": (4, 8, 16, 32), "warps": (1, 2, 4, 8)}
DEFAULT = {"keys_per_warp": 4, "warps": 1}
KEYS, COUNTS = ("delta_net heads=1", "delta_net heads=2"), (1, 2, 4, 8)


def best(tokens):
    return {"keys_per_warp": 16, "warps": tokens}


def cost(settings, tokens):
    return 10.0 * tokens + sum(abs(settings[name] - best(tokens)[name]) for name in SPACE)


@dataclass(frozen=True)
class FakeGpu:
    folder: Path
    # What a candidate does, by method, tokens (or None for any) and the values of its settings.
    mishaps: dict = field(default_factory=dict)
    file: str = "launch_table.json"
    keys: tuple = KEYS
    name: str = "Fake GPU"

    def __call__(self):
        cases = [Case(key, tokens, SPACE, DEFAULT) for key in self.keys for tokens in COUNTS]
        timers = {case[:2]: _Timer(self, case) for case in cases}
        return Survey(self.name, "3.9.0", self.file, cases), timers

    def clock(self):
        return sum(float(file.name.split()[1]) for file in self.folder.glob("waited *"))

    def calls(self):
        """Each has its process, GPU, op, tokens, method and settings."""
        return list(map(json.loads, (self.folder / "calls").read_text().splitlines()))


@dataclass(frozen=True)
class _Timer:
    gpu: FakeGpu
    case: Case

    def prepare(self, candidates):
        return [each for each in candidates if self._begin("prepare", each) != "too large"]

    def time(self, settings, replays):
        self._begin("time", settings)
        return cost(settings, self.case.tokens)

    def is_right(self, settings):
        return self._begin("is_right", settings) != "wrong"

    def _begin(self, method, settings):
        who = os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]
        with (self.gpu.folder / "calls").open("a") as file:
            file.write(json.dumps([*who, *self.case[:2], method, settings]) + "\n")
        keys = ((method, tokens, *settings.values()) for tokens in (self.case.tokens, None))
        match mishap := next(filter(None, map(self.gpu.mishaps.get, keys)), None):
            case "no build":
                raise Unusable("ptxas failed")
            case "fault":
                raise RuntimeError("an illegal memory access was encountered")
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "kill the job":
                os.kill(os.getppid(), signal.SIGKILL)
                threading.Event().wait()
            case int(seconds):  # it hangs for so long, and on
                (self.gpu.folder / f"waited {seconds} {os.getpid()}").touch()
                threading.Event().wait()
        return mishap
