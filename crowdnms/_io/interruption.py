"""Lets a run reach a point where it can be saved before Ctrl-C ends it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interruption:
    """While entered, the first Ctrl-C only sets `is_asked`. A second one acts as usual."""

    def __init__(self) -> None:
        self.is_asked = self._acts_at_once = False

    def __enter__(self) -> "Interruption":
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._ask)
        return self

    def __exit__(self, *error: Any) -> None:
        if signal.getsignal(signal.SIGINT) == self._ask:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _ask(self, *signal_and_frame: Any) -> None:
        was_asked, self.is_asked = self.is_asked, True
        if was_asked or self._acts_at_once:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def cancelling(self) -> Iterator[None]:
        """A block that Ctrl-C cuts short, since nothing in it needs saving."""
        with contextlib.suppress(KeyboardInterrupt):
            self._acts_at_once = True
            try:
                yield
            finally:
                self._acts_at_once = False


def leave_to_parent(worker: int) -> None:
    """A terminal sends Ctrl-C to the loading processes too."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
