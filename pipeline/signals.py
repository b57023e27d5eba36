"""How the launcher takes Ctrl-C, SIGTERM and SIGHUP."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from types import FrameType


def on_stop_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, handler)


def quit_now(*_: object) -> None:
    """An exception would wait for the threads that hash or download, which need no clean-up."""
    with suppress(OSError):  # the terminal may be gone
        os.write(2, b"interrupted\n")
    os._exit(130)


class StopRequests:
    """Notes signals for the launcher to poll: an exception could land inside a clean-up."""

    def __init__(self) -> None:
        self._count = 0
        on_stop_signals(self._note)

    @property
    def asked(self) -> bool:
        return self._count > 0

    @property
    def urgent(self) -> bool:
        return self._count > 1

    def _note(self, *_: object) -> None:
        if self.urgent:  # the launcher itself is stuck, say on a tracking server
            quit_now()
        self._count += 1
