"""Keeps Python's garbage collector from stalling a loop that streams tokens."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 50_000  # made between collections; by default, a few requests make enough


@contextmanager
def rare_collections() -> Iterator[None]:
    """What exists by now is not scanned again: with the libraries, that takes several steps."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
