"""What this machine has, found without importing torch."""

import os
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

LIBRARIES = ("torch", "triton", "transformers", "tokenizers", "lm-eval")
MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Gpu(NamedTuple):
    name: str
    memory: int | None  # bytes; a MIG slice does not tell
    driver: str
    id: str = ""  # for CUDA_VISIBLE_DEVICES


def visible_gpus() -> list[Gpu]:
    query = "--query-gpu=index,uuid,name,memory.total,driver_version"
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.split(", ") for line in listing.stdout.splitlines() if line.count(", ") == 4]
    gpus = {
        (index, uuid): Gpu(name, int(mib) << 20 if mib.isdigit() else None, driver, uuid)
        for index, uuid, name, mib, driver in rows
    }
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not gpus:
        return list(gpus.values())
    visible = []
    for entry in map(str.strip, selection.split(",")):
        if entry.startswith("MIG-"):
            # A process sees one slice.
            return [next(iter(gpus.values()))._replace(memory=None, id=entry)]
        matches = [
            gpu
            for (index, uuid), gpu in gpus.items()
            if entry == index or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break  # CUDA ignores everything from the first invalid entry on
        visible += matches
    return visible


def host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for file in MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(file).read_text()))
    return min(limits)


def environment(gpus: list[Gpu]) -> dict[str, str]:
    """All that a measurement depends on, but for our own code."""
    return libraries() | {
        "cpu": f"{psutil.cpu_count()} x {_cpu_name()}",
        "gpus": ", ".join(f"{gpu.name} (driver {gpu.driver})" for gpu in gpus) or "none",
    }


@cache
def libraries() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
