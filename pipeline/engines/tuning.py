"""Whether another engine's expert kernel can be tuned, and for which shape."""

import json
import subprocess
import sys
from functools import cache
from hashlib import sha256
from pathlib import Path

from bringup.errors import InputError
from bringup.kernels.foreign import BLOCK, FORMATS, MODULES, Shard
from bringup.pipeline.setup import Setup

# Importing the engine would take seconds.
_FIND = """
import importlib.util, json, sys
specs = [importlib.util.find_spec(name) for name in sys.argv[1:]]
print(json.dumps([spec and spec.origin for spec in specs]))
"""


def shard_of(setup: Setup, engine: str, tp: int | None, ep: int | None) -> Shard:
    """`tp` GPUs split each expert, and `ep` groups share the experts out. By default, the run's."""
    moe, format = setup.architecture.moe, setup.formats.get("expert", "bf16")
    if format not in FORMATS:
        raise InputError(
            f"tune.target={engine} tunes {' and '.join(FORMATS)} experts: "
            f"it does not run {format} on its Triton kernel"
        )
    run_ep = setup.engine.ep or setup.ranks
    run = setup.ranks // run_ep, run_ep
    tp, ep = (tp or 1, ep or 1) if tp or ep else run
    if setup.engine.name == engine and (tp, ep) != run:
        raise InputError(
            f"engine={engine} would not read a file for tune.tp={tp} tune.ep={ep}: "
            f"this run has tune.tp={run[0]} tune.ep={run[1]}"
        )
    slots = setup.foreign_slots
    if engine == "vllm" and min(tp, ep) > 1:
        raise InputError("vllm splits each expert or shares them out: tune.tp or tune.ep must be 1")
    if ep > slots or (engine == "sglang" and slots % ep):
        raise InputError(f"tune.ep={ep} must divide the {slots} experts")
    if moe.width % tp:
        raise InputError(f"tune.tp={tp} must divide an expert's width of {moe.width}")
    hidden, width = setup.architecture.hidden_size, moe.width // tp
    if format == "fp8" and (width % BLOCK or hidden % BLOCK):
        raise InputError(
            f"with tune.tp={tp}, an expert of {hidden} x {width} would cut through its FP8 blocks"
        )
    return Shard(format, -(-slots // ep), slots, moe.top_k, hidden, width)


@cache
def installed_kernel(engine: str, python: str | None) -> str:
    """A hash of the engine's kernel and of its Triton's version. Refuses if either is missing."""
    program = python or sys.executable
    command = [program, "-P", "-c", _FIND, engine, "triton"]
    try:
        found = subprocess.run(command, capture_output=True, check=True, timeout=60)
        package, triton = json.loads(found.stdout.splitlines()[-1])
    except OSError as error:
        raise InputError(f"cannot start tune.python={program}: {error.strerror}") from None
    except (subprocess.SubprocessError, ValueError, IndexError):
        raise InputError(f"tune.python={program} is not Python 3.12 or later") from None
    if not (package and triton):
        raise InputError(
            f"tune.target={engine} needs {'triton' if package else engine}, which {program} lacks. "
            "Set tune.python to the Python that has it"
        )
    kernel = Path(package).parents[1] / f"{MODULES[engine].replace('.', '/')}.py"
    if not kernel.exists():
        raise InputError(f"this version of {engine} cannot be tuned: it has no {kernel}")
    return sha256(kernel.read_bytes() + Path(triton).read_bytes()).hexdigest()
