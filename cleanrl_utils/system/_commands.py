"""The part of `cli` that every command needs. It imports no torch, so that `status` is quick."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from cleanrl_utils.errors import RunError, Stopped, UsageError
from cleanrl_utils.system import _console


def run(command: Callable[[], object]) -> None:
    """Call `command`, and report its expected failures without a traceback."""
    with _console.forgiving():
        try:
            command()
        except (UsageError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except Stopped as stop:
            sys.exit(stop.exit_code)
        except KeyboardInterrupt:
            sys.exit(130)
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not re.search("out of memory|can't allocate memory", str(error)):
                raise
            print(f"error: out of memory ({_console.first_line(error)})", file=sys.stderr)
            sys.exit(1)


class Parser(argparse.ArgumentParser):
    """For the tools that take lists or positional arguments. Errors are one line; `--a_b` means `--a-b`."""

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        words = []
        for word in sys.argv[1:] if argv is None else argv:
            name, equals, value = word.partition("=")
            words.append(name.replace("_", "-") + equals + value if word.startswith("--") else word)
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see --help")


def path(text: str) -> Path:
    """A shell leaves `~` as it is inside quotes, and after `=`."""
    return Path(os.path.expanduser(text))
