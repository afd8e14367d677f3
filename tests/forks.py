"""Python commands, forked from a process that has the large libraries loaded. That saves five seconds a command."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

TESTS = Path(__file__).resolve().parent
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloaded"])


def heed_signals():
    """`nohup` and a shell's `&` have these ignored, which a child would inherit."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def run(words, variables, folder, output=None):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    heed_signals()
    if output:
        with open(output, "w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    sys.executable = variables.get("RELAYED_PYTHON", sys.executable)
    sys.stdout.reconfigure(line_buffering=True)
    first, *rest = words
    sys.path[:0] = [
        folder if first in ("-m", "-c") else str(Path(first).resolve().parent),
        *filter(None, variables.get("PYTHONPATH", "").split(":")),
    ]
    sys.argv[:] = rest if first in ("-m", "-c") else words
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    else:
        runpy.run_path(first, run_name="__main__")


def launch(process):
    """The server outlives the test, and so must not be in its folder."""
    with contextlib.chdir("/"), mock.patch.dict(os.environ, PYTHONPATH=f"{TESTS}{os.pathsep}{TESTS.parent}"):
        process.start()


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, words, variables):
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._process = CONTEXT.Process(target=run, args=(words, variables, os.getcwd(), self._output.name))
        launch(self._process)
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        return Path(self._output.name).read_text(), None
