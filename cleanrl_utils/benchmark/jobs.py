"""One run of a sweep: its command, folder and log."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from cleanrl_utils.storage import _layout
from cleanrl_utils.system import files, signals

STOPPED_CODES = frozenset(code for number in signals.STOP_SIGNALS for code in (128 + number, -number))


def search_path() -> str:
    """`python` in a command means the sweep's own, whether or not its environment was activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


@dataclass(frozen=True)
class Job:
    base_command: tuple[str, ...]
    env_id: str
    seed: int
    out: Path

    @property
    def name(self) -> str:
        return f"{files.safe_name(self.env_id)}__seed{self.seed}"

    @property
    def run_dir(self) -> Path:
        return self.out / self.name

    @property
    def log(self) -> Path:
        return self.out / "logs" / f"{self.name}.log"

    @property
    def command(self) -> list[str]:
        return [*self.base_command, "--env-id", self.env_id, "--seed", str(self.seed), "--run-dir", str(self.run_dir)]

    def is_done(self) -> bool:
        """Whether this very command has finished here. Any other is run, and the script extends or refuses."""
        marker, summary = self.log.with_suffix(".done"), self.run_dir / _layout.SUMMARY
        finished = marker.exists() and summary.exists() and summary.stat().st_size > 0
        return finished and marker.read_text() == shlex.join(self.base_command)

    def _is_running(self) -> bool:
        return files._is_locked(self.log) or files._is_locked(self.run_dir / _layout.LOCK)

    def mark_done(self) -> None:
        self.log.with_suffix(".done").write_text(shlex.join(self.base_command))

    def start(self, variables: dict[str, str], cores: list[int] | None = None) -> subprocess.Popen[bytes]:
        """Start it in its own session, so that a terminal's Ctrl-C reaches it once, through the sweep."""

        def prepare() -> None:
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning goes to every process, and would kill it
            if cores and hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, cores)

        with self.log.open("a") as log:
            with contextlib.suppress(OSError):
                files._lock(log)  # the run inherits it, which shows that it is alive before it has claimed its folder
            print(f"$ {shlex.join(self.command)}", file=log, flush=True)
            return subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **variables, "PATH": search_path(), "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
                preexec_fn=prepare,
            )

    def last_line(self) -> str:
        try:
            with self.log.open("rb") as log:
                log.seek(max(0, self.log.stat().st_size - 4096))
                lines = log.read().decode(errors="replace").strip().splitlines()
        except OSError:
            return ""
        errors = [line for line in lines[-2:] if line.startswith("error:")]  # a second line may give the remedy
        return (errors or lines or [""])[-1]
