"""Where a rank has got to, in a file that the engine can read even if the rank is stuck."""

import faulthandler
import mmap
import signal
import struct
from pathlib import Path
from typing import NamedTuple

DUMP_STACKS = signal.SIGUSR1
_FORMAT = struct.Struct("<Q56s")
_memory = bytearray(_FORMAT.size)  # stays private in a process that no engine watches
_count = 0


class Position(NamedTuple):
    entered: int  # operations so far. All ranks enter the same ones, in the same order
    operation: str


def light(file: Path) -> None:
    """Called once by a rank. The signal handler runs without the interpreter's lock."""
    global _memory
    with file.open("w+b") as opened:
        opened.truncate(_FORMAT.size)
        _memory = mmap.mmap(opened.fileno(), _FORMAT.size)  # type: ignore[assignment]
    faulthandler.register(DUMP_STACKS, stacks_file(file).open("w"))


def enter(operation: str) -> None:
    global _count
    _count += 1
    _FORMAT.pack_into(_memory, 0, _count, operation.encode())


def read(file: Path) -> Position:
    data = file.read_bytes() if file.exists() else b""
    count, name = _FORMAT.unpack(data.ljust(_FORMAT.size, b"\0"))
    return Position(count, name.rstrip(b"\0").decode() or "starting")


def stacks_file(file: Path) -> Path:
    return file.with_suffix(".stacks")
