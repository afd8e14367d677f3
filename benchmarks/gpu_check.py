"""Everything that needs a GPU, in under 8 minutes. `--device cpu` rehearses it on a pretended one, in under 10.

Each step of `gpu_steps.py` has a process and a time limit of its own, so that no failure hides another, and its
result is written as soon as it is known. The steps run side by side; the benchmark then runs alone.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import gpu_steps, measure
from benchmarks.scripts import ROOT
from cleanrl_utils.system import machine, markdown

DEADLINES = {"cuda": (220, 465), "cpu": (500, 595)}  # seconds from the start: for the steps, and for the benchmark


class Report:
    """A Markdown table that grows by a row at a time, with each step's output in a folder beside it."""

    def __init__(self, path: Path, heading: str) -> None:
        self.path, self.logs = path, path.with_suffix("")
        self.failures: list[str] = []
        self._lock = threading.Lock()
        self.logs.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{heading}\n\n{markdown.table(['Step', 'Result', 'Seconds', 'Finding'], [])}\n")

    def add(self, text: str) -> None:
        with self._lock, self.path.open("a") as file:
            print(text, file=file)
            print(text, flush=True)

    def run(self, name: str, words: list[str], deadline: float, **variables: str) -> None:
        """Run Python with `words`. Its last line of output is the finding."""
        started, log = time.monotonic(), self.logs / f"{re.sub(r'[^a-z0-9_]+', '-', name)}.log"
        with log.open("w") as output:
            command, environment = [sys.executable, "-u", *words], os.environ | variables
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        try:
            result = "FAILED" if process.wait(max(0, deadline - started)) else "passed"
        except subprocess.TimeoutExpired:
            result = "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.failures += [name] * (result != "passed")
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        finding = next((line for line in reversed(lines) if line.startswith(gpu_steps.FINDING)), lines[-1])
        row = [name, result, f"{time.monotonic() - started:.0f}", finding.removeprefix(gpu_steps.FINDING)[:300]]
        self.add(markdown.table([""] * 4, [row]).splitlines()[-1])


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(DEADLINES), default="cuda")
    parser.add_argument("--only", default="", help="run the steps whose names hold this text")
    parser.add_argument("--out", type=Path, default=ROOT / "reports" / "gpu-check.md", help="the report, a .md file")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA GPU, and torch sees none. --device cpu rehearses it.")
    steps = {name: ["-m", "benchmarks.gpu_steps", args.device, name] for name in gpu_steps.steps(args.device)}
    steps["tests"] = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/accelerate/test_cuda.py"]
    if args.out.suffix != ".md" or not any(args.only in name for name in [*steps, "benchmark"]):
        parser.error(f"--out must end in .md, and --only be a part of: {'; '.join(steps)}; benchmark")

    rehearsal = " A rehearsal: the GPU was pretended." * (args.device == "cpu")
    report = Report(args.out.resolve(), f"{measure.hardware(args.device)}.{rehearsal}")
    steps_end, end = (started + seconds for seconds in DEADLINES[args.device])
    with tempfile.TemporaryDirectory() as temporary:
        variables = {"TMPDIR": temporary, "XDG_STATE_HOME": temporary}
        variables |= {"CUDA_VISIBLE_DEVICES": ""} if args.device == "cpu" else {}
        shared = variables | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
        with ThreadPoolExecutor(min(machine.cores(), 12)) as pool:
            chosen = [name for name in steps if args.only in name]
            list(pool.map(lambda name: report.run(name, steps[name], steps_end, **shared), chosen))
        if args.only in "benchmark":
            table = report.logs / "benchmark.md"
            table.write_text("")
            words = ["-m", "benchmarks.speed", "--device", args.device, "--rounds", "1", "--out", str(table)]
            words += ["--windows", "1", "--no-peers"] if args.device == "cpu" else ["--windows", "2"]
            report.run("benchmark", words, end, **variables)
            report.add(f"\n{table.read_text().strip()}")
    outcome = f"Not passed: {'; '.join(report.failures)}" if report.failures else "Every step passed"
    report.add(f"\n{outcome}. The check took {time.monotonic() - started:.0f} s.")
    print(f"Results: {report.path}. Each step's output: {report.logs}")
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
