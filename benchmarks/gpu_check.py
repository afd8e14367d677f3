"""Everything that needs a GPU, the most valuable first. `--device cpu` rehearses it on a pretended one.

A call ends within 8 minutes, and the next goes on from there. Each step of `gpu_steps.py` has a process and a time
limit of its own, so that no failure hides another, and its result is saved as soon as it is known.
"""

import argparse
import contextlib
import hashlib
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
from typing import Any

import psutil
import torch

from benchmarks import gpu_steps, gpu_tables, measure
from benchmarks.gpu_steps import Step
from benchmarks.scripts import ROOT
from cleanrl_utils import cli
from cleanrl_utils.accelerate import gpu
from cleanrl_utils.errors import require
from cleanrl_utils.system import files, machine

SECONDS = 470  # for one call
STEPS_LEFT = 3  # the exit code of a call after which there is more to do
RESULTS = {0: "passed", gpu_steps.NOT_JUDGED: "not judged", None: "OUT OF TIME"}  # by exit code


class Check:
    """The results so far. They are kept in a folder beside the report, with each step's output."""

    def __init__(self, report: Path, stages: list[list[Step]], device: str, hardware: str, code: str) -> None:
        self.report, self.folder, self.stages, self.device = report, report.with_suffix(""), stages, device
        self.steps, self.hardware, self.code = [step for stage in stages for step in stage], hardware, code
        self._path, self._lock, self._is_ending = self.folder / "results.json", threading.Lock(), False
        saved: Any = {"hardware": hardware, "results": {}}
        saved |= files.read_json(self._path) if self._path.exists() else {}
        require(saved["hardware"] == hardware, f"{report} is from {saved['hardware']}; give another --out")
        self.results: dict[str, Any] = saved["results"]
        files.require_writable(self.folder, "--out")
        self.folder.mkdir(parents=True, exist_ok=True)

    def is_due(self, step: Step) -> bool:
        """A step that failed is tried again once the code has changed."""
        result = self.results.get(step.name)
        return (
            not result or "again" in result or (result["result"] in gpu_tables.FAILURES and result["code"] != self.code)
        )

    def run(self, chosen: list[Step], deadline: float, workers: int) -> None:
        """In order, up to the first step whose limit would pass the deadline. A stage's steps run side by side."""

        for step in chosen:
            self.results.get(step.name, {})["again"] = True  # in case this call does not reach it
        self._save()

        def take(step: Step) -> None:
            self._is_ending |= time.monotonic() + step.limit > deadline
            if self.results.get(f"{step.subject}: {step.needs}", {}).get("result") in gpu_tables.FAILURES:
                self._record(step, "FAILED", f"it was not run, since {step.needs} failed", 0)
            elif not self._is_ending:
                self._run_step(step)

        with ThreadPoolExecutor(workers) as pool:
            try:
                for stage in self.stages:
                    list(pool.map(take, [step for step in stage if step in chosen]))
            finally:
                self._is_ending = True

    def command(self, step: Step) -> list[str]:
        return [sys.executable, "-u", "-m", "benchmarks.gpu_steps", self.device, step.name]

    def _run_step(self, step: Step) -> None:
        started, log = time.monotonic(), self.folder / f"{re.sub(r'[^a-z0-9_]+', '-', step.name.lower())}.log"
        with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
            path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
            variables = {"PYTHONPATH": path, "XDG_STATE_HOME": folder, "TORCHINDUCTOR_COMPILE_THREADS": "2"}
            if self.device == "cpu":
                variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            options: dict[str, Any] = {"cwd": folder, "env": os.environ | variables, "stdout": output, "stderr": output}
            code = wait_for(subprocess.Popen(self.command(step), **options), step.limit)
        if code in (gpu_steps.INTERRUPTED, -signal.SIGINT):  # by Ctrl-C, which is no result
            return
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        finding = next((line for line in reversed(lines) if line.startswith(gpu_steps.FINDING)), lines[-1])
        finding = finding.removeprefix(gpu_steps.FINDING).replace(f"{folder}/", "").replace(f"{ROOT}/", "")[:300]
        self._record(step, RESULTS.get(code, "FAILED"), finding, round(time.monotonic() - started))

    def _record(self, step: Step, result: str, finding: str, seconds: int) -> None:
        with self._lock:
            self.results[step.name] = {"result": result, "finding": finding, "code": self.code, "seconds": seconds}
            self._save()
            print(f"{step.name}: {gpu_tables.cell(step, self.results[step.name], self.code, True)}", flush=True)

    def _save(self) -> None:
        files.write_json(self._path, {"hardware": self.hardware, "results": self.results})
        self.report.write_text(f"{self.hardware}.\n\n{gpu_tables.tables(self.steps, self.results, self.code)}\n")


def wait_for(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """Its exit code; or None if it took too long, and was killed with all that it had started."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        return None


def digest_of_the_code() -> str:
    paths = [*ROOT.glob("*.py"), *ROOT.glob("cleanrl_utils/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    paths += [ROOT / "Makefile", ROOT / "tests" / "accelerate" / "test_cuda.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:8]


def main() -> None:
    started = psutil.Process().create_time() - time.time() + time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--only", metavar="TEXT", help="run just the steps whose names hold this, even if they have run"
    )
    parser.add_argument("--out", type=Path, help="the report (default: reports/gpu-check.md, or gpu-rehearsal.md)")
    args = parser.parse_args()
    is_real, workers = args.device == "cuda", min(machine.cores(), 12)
    if is_real:
        require(torch.cuda.is_available(), f'gpu-check needs a GPU; FLAGS="--device cpu" rehearses it. {gpu.verdict()}')
        workers = max(1, min(workers, int(torch.cuda.get_device_properties(0).total_memory // 6e9)))
    report = args.out or ROOT / "reports" / ("gpu-check.md" if is_real else "gpu-rehearsal.md")
    require(report.suffix == ".md", "--out must end in .md")
    stages = gpu_steps.stages(args.device)
    names = [step.name for stage in stages for step in stage]
    require(any((args.only or "") in name for name in names), f"--only must be a part of one of: {'; '.join(names)}")

    hardware = measure.hardware(args.device) + ("" if is_real else ". A rehearsal: no figure is a GPU's")
    check = Check(report.resolve(), stages, args.device, hardware, digest_of_the_code())
    chosen = [step for step in check.steps if (args.only in step.name if args.only else check.is_due(step))]
    check.run(chosen, started + SECONDS, workers)

    print(f"\n{report.read_text()}\nThis call took {time.monotonic() - started:.0f} s.")
    print(f"The report is {report}, and each step's output is in {report.with_suffix('')}.")
    left = sum(map(check.is_due, check.steps))
    if left:
        print(f"{left} steps are left. Call it again{' without --only' if args.only else ''} to go on.")
    has_failed = any(result["result"] in gpu_tables.FAILURES for result in check.results.values())
    sys.exit(STEPS_LEFT if left else int(has_failed))


if __name__ == "__main__":
    cli.run(main)
