"""Python commands, forked from a process that has the large libraries loaded. That saves five seconds a command."""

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


def _run(words, variables, folder, output):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    heed_signals()
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    first, *rest = words
    sys.path[:0] = [
        folder if first in ("-m", "-c") else str(Path(first).resolve().parent),
        *variables["PYTHONPATH"].split(":"),
    ]
    sys.argv[:] = rest if first in ("-m", "-c") else words
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    else:
        runpy.run_path(first, run_name="__main__")


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, words, variables):
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._process = CONTEXT.Process(target=_run, args=(words, variables, os.getcwd(), self._output.name))
        here = os.getcwd()
        os.chdir("/")  # the server outlives the test, and so must not be in its folder
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(TESTS), str(TESTS.parent)])):
            self._process.start()
        os.chdir(here)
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
