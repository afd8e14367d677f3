"""One run of a sweep: its command, folder and log."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from cleanrl_utils.benchmark import _command
from cleanrl_utils.storage import layout, sweeps
from cleanrl_utils.system import files

STOPPED_CODES = sweeps.STOPPED_CODES


def search_path() -> str:
    """`python` in a command means the sweep's own, whether or not its environment was activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


@dataclass(frozen=True)
class Job:
    base_command: tuple[str, ...]  # with the variant's flags
    env_id: str
    seed: int
    out: Path
    variant: _command.Variant = ()
    code: _command.Code | None = None

    @property
    def name(self) -> str:
        name = f"{files.safe_name(self.env_id)}__seed{self.seed}"
        return f"{_command.folder(self.variant)}/{name}" if self.variant else name

    @property
    def run_dir(self) -> Path:
        return self.out / self.name

    @property
    def log(self) -> Path:
        return self.out / sweeps.LOGS / f"{self.name}.log"

    @property
    def command(self) -> list[str]:
        words = (_command.filled(word, self.env_id, self.seed) for word in self.base_command)
        return [*words, "--env-id", self.env_id, "--seed", str(self.seed), "--run-dir", str(self.run_dir)]

    def is_done(self) -> bool:
        """Whether this very command has finished here. Any other is run, and the script extends or refuses."""
        marker, summary = self.log.with_suffix(".done"), self.run_dir / layout.SUMMARY
        finished = marker.exists() and summary.exists() and summary.stat().st_size > 0
        return finished and marker.read_text() == shlex.join(self.base_command)

    def _is_running(self) -> bool:
        return files.is_locked(self.log) or files.is_locked(self.run_dir / layout.LOCK)

    def mark_done(self) -> None:
        self.log.with_suffix(".done").write_text(shlex.join(self.base_command))

    def _note_exit(self, code: int) -> None:
        sweeps.note_exit(self.log, code)
        if code == 0:
            self.mark_done()

    def _environment(self, variables: dict[str, str]) -> dict[str, str]:
        return {**os.environ, **variables, "PATH": search_path(), "PYTHONUNBUFFERED": "1"}

    def start(self, variables: dict[str, str], cores: list[int] | None = None) -> subprocess.Popen[bytes]:
        """Start it in its own session, so that a terminal's Ctrl-C reaches it once, through the sweep."""

        def prepare() -> None:
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning goes to every process, and would kill it
            if cores and hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, cores)

        command = self.command
        if self.code and self.code.is_edited(self.env_id):
            print(f"The code has been edited, so {self.name} runs the sweep's copy: {self.code.copy}")
            command = self.code.with_copy(command)
            paths = [str(self.code.script.parent), os.environ.get("PYTHONPATH")]
            variables = variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            with contextlib.suppress(OSError):
                files.lock(log)  # the run inherits it, so it shows as alive before it has claimed its folder
            sweeps.note_exit(self.log, None)
            print(f"$ {shlex.join(command)}", file=log, flush=True)
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=self._environment(variables),
                start_new_session=True,
                preexec_fn=prepare,
            )

    def last_line(self) -> str:
        lines = sweeps.last_lines(self.log)
        errors = [line for line in lines[-2:] if line.startswith("error:")]  # a second line may give the remedy
        return (errors or lines or [""])[-1]
