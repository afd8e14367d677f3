"""Everything that needs a GPU, the most valuable first. `--device cpu` rehearses it on a mock GPU.

A call ends within 8 minutes, and the next goes on from there. Each step of `gpu_steps.py` has a process and a time
limit of its own, so that no failure hides another, and its result is saved as soon as it is known.
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import gpu_steps, measure
from benchmarks.gpu_steps import Step
from benchmarks.scripts import ROOT
from cleanrl_utils import cli
from cleanrl_utils.accelerate import gpu
from cleanrl_utils.errors import require
from cleanrl_utils.system import files, machine, markdown

SECONDS = 460  # for one call, after Python has started
STEPS_LEFT = 3  # the exit code of a call after which there is more to do
RESULTS = {0: "passed", gpu_steps.NOT_JUDGED: "not judged", None: "OUT OF TIME"}  # by exit code
FAILURES = {"FAILED", "OUT OF TIME"}


class Check:
    """The results so far. They are kept in a folder beside the report, with each step's output."""

    def __init__(self, report: Path, stages: list[list[Step]], device: str, hardware: str) -> None:
        self.report, self.folder, self.stages, self.device = report, report.with_suffix(""), stages, device
        self.hardware, self._path = hardware, self.folder / "results.json"
        self._lock, self._is_ending = threading.Lock(), False
        saved: Any = files.read_json(self._path) if self._path.exists() else {"hardware": hardware, "results": {}}
        require(saved["hardware"] == hardware, f"{report} is from {saved['hardware']}; give another --out")
        self.results: dict[str, list[str]] = saved["results"]  # by step: its result and its finding

    def forget(self, text: str) -> None:
        """Make the steps due again whose name or result holds `text`."""
        self.results = {name: found for name, found in self.results.items() if text not in f"{name} {found[0]}"}

    def run(self, deadline: float, workers: int, only: str = "") -> None:
        """The due steps in order, until one's limit would pass the deadline. A stage's steps run side by side."""

        def take(step: Step) -> None:
            if step.name not in self.results and only in step.name:
                self._is_ending |= time.monotonic() + step.limit > deadline
                if not self._is_ending:
                    self._run_step(step)

        self._save()
        with ThreadPoolExecutor(workers) as pool:
            try:
                for stage in self.stages:
                    list(pool.map(take, stage))
            finally:
                self._is_ending = True

    def command(self, step: Step) -> list[str]:
        return [sys.executable, "-u", "-m", "benchmarks.gpu_steps", self.device, step.name]

    def _run_step(self, step: Step) -> None:
        log = self.folder / f"{files.safe_name(step.name)}.log"
        with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
            path = os.pathsep.join([str(ROOT), *sys.path])
            variables = os.environ | {"PYTHONPATH": path, "XDG_STATE_HOME": folder}
            variables["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
            if self.device == "cpu":
                variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            process = psutil.Popen(self.command(step), cwd=folder, env=variables, stdout=output, stderr=output)
            code = wait_for(process, step.limit)
        if code in (gpu_steps.INTERRUPTED, -signal.SIGINT):  # by Ctrl-C, which is no result
            return
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        finding = next((line for line in reversed(lines) if line.startswith(gpu_steps.FINDING)), lines[-1])
        finding = finding.removeprefix(gpu_steps.FINDING).replace(f"{folder}/", "").replace(f"{ROOT}/", "")[:300]
        result = "measured" if code == 0 and step.is_timing else RESULTS.get(code, "FAILED")
        with self._lock:
            self.results[step.name] = [result, finding]
            self._save()
            print(f"{step.name}: {result}: {finding}", flush=True)

    def rows(self) -> list[list[str]]:
        return [[step.name, *self.results.get(step.name, ["not run", ""])] for stage in self.stages for step in stage]

    def _save(self) -> None:
        files.write_json(self._path, {"hardware": self.hardware, "results": self.results})
        table = markdown.table(["Step", "Result", "Finding"], self.rows())
        counts = ", ".join(f"{count} {name}" for name, count in Counter(row[1] for row in self.rows()).items())
        self.report.write_text(f"{self.hardware}.\n\n{table}\n\n{counts}.\n")


def wait_for(process: psutil.Popen, seconds: float) -> int | None:
    """Its exit code; or None if it took too long, and was killed with all that it had started."""
    try:
        return process.wait(seconds)
    except psutil.TimeoutExpired:
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        return None


def main() -> None:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", default="", metavar="TEXT", help="run, or run again, the steps whose names hold this")
    parser.add_argument("--retry", action="store_true", help="run the steps that failed again")
    parser.add_argument("--out", type=Path, help="the report (default: reports/gpu-check.md, or gpu-rehearsal.md)")
    args = parser.parse_args()
    report, hardware, workers = ROOT / "reports/gpu-rehearsal.md", "A rehearsal on a mock GPU", machine.cores()
    if args.device == "cuda":
        require(torch.cuda.is_available(), f'gpu-check needs a GPU; FLAGS="--device cpu" rehearses it. {gpu.verdict()}')
        report, hardware = ROOT / "reports/gpu-check.md", measure.hardware("cuda")
        workers = max(1, min(workers, int(torch.cuda.get_device_properties(0).total_memory // 6e9)))
    report = args.out or report
    require(report.suffix == ".md", "--out must end in .md")

    check = Check(report.resolve(), gpu_steps.stages(args.device), args.device, hardware)
    require(any(args.only in row[0] for row in check.rows()), f"--only: no step has {args.only!r} in its name")
    for text in filter(None, [args.only, *(FAILURES if args.retry else ())]):
        check.forget(text)
    check.run(deadline, workers, args.only)

    print(f"\n{report.read_text()}\nThe report is {report}, and each step's output is in {check.folder}.")
    results = {row[1] for row in check.rows()}
    if "not run" in results:
        print("Steps are left. Call it again, without --only, to go on.")
        sys.exit(STEPS_LEFT)
    sys.exit(bool(results & FAILURES))


if __name__ == "__main__":
    cli.run(main)
