"""Stop requests. A signal sets a flag, and work ends where the code next looks at it, or inside `interruptible`."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cleanrl_utils.errors import Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_received = 0
_is_interruptible = False


def received() -> int:
    """The number of the signal that asked for a stop, or 0."""
    return _received


def raise_if_received() -> None:
    if _received:
        raise Stopped(_received)


def _note(number: int, _frame: object) -> None:
    global _received, _is_interruptible
    if number == _received == signal.SIGINT:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait
    _received = number
    if _is_interruptible:
        _is_interruptible = False
        raise KeyboardInterrupt  # which an environment's `except Exception` lets through


def interruptible(function: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
    """Call a function that may hang, or fail because the signal has also reached its child process.

    This is no context manager, since a signal could then land in its `__enter__` or `__exit__`, outside the `try`.
    """
    global _is_interruptible
    try:
        try:
            _is_interruptible = True
            raise_if_received()
            return function(*inputs, **options)
        finally:
            _is_interruptible = False
    except BaseException:
        raise_if_received()
        raise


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
