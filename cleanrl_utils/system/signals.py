"""Stop requests. A signal only sets a flag; work ends where the code next looks at it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cleanrl_utils.errors import Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_received = 0


def received() -> int:
    """The number of the signal that asked for a stop, or 0."""
    return _received


def raise_if_received() -> None:
    if _received:
        raise Stopped(_received)


def _note(number: int, _frame: object) -> None:
    global _received
    if number == _received == signal.SIGINT:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait
    _received = number


@contextmanager
def deferred() -> Iterator[None]:
    global _received
    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # a closed terminal, unless under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # only it may set handlers
        numbers = []
    previous = {number: signal.signal(number, _note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received = 0
