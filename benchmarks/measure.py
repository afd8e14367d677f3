"""Timing real processes, for the benchmarks."""

import itertools
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.scripts import ROOT
from cleanrl_utils.system import machine

Marks = list[tuple[int, float]]  # a step, and the time at which its updates were done


def check(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def execute(*arguments: object) -> tuple[float, float]:
    """Run Python with `arguments`. Return the time it was started at, and its peak resident memory in GB."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.time()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{arguments} failed:\n{output.read()[-3000:]}")
    return started, usage.ru_maxrss * 1024 / 1e9


def logged_marks(run_dir: Path) -> Marks:
    """From a run's TensorBoard log: the start of training, then every time it logged its speed."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    start = events.Tensors("hyperparameters/text_summary")[0]
    speeds = events.Scalars("charts/SPS") if "charts/SPS" in events.Tags()["scalars"] else []
    return [(event.step, event.wall_time) for event in [start, *speeds]]


def shares(run_dir: Path, phases: tuple[str, ...], after_step: int) -> list[float]:
    """Each phase's median share of the time, in the windows that end after `after_step`."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    logged = (events.Scalars(f"time/{phase}") for phase in phases)
    return [statistics.median(event.value for event in points if event.step > after_step) for points in logged]


def rates(marks: Marks, after_step: int) -> list[float]:
    """Steps a second in each window that begins at `after_step` or later."""
    return [(b - a) / (t1 - t0) for (a, t0), (b, t1) in itertools.pairwise(marks) if a >= after_step]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def matmul_rate(device: str) -> float:
    """FLOP/s of a large float32 matrix product (TF32 on CUDA): the best of several."""
    torch.backends.cuda.matmul.allow_tf32 = True
    size, times = 8192 if device == "cuda" else 2048, []
    matrix = torch.randn(size, size, device=device)
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def hardware(device: str) -> str:
    info = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    cpu = next((line.partition(":")[2].strip() for line in info if line.startswith("model name")), platform.machine())
    gpu = f"{torch.cuda.get_device_name()}, " if device == "cuda" else ""
    return (
        f"{gpu}{machine.cores()} cores of {cpu} ({torch.backends.cpu.get_cpu_capability()}), torch {torch.__version__}"
    )
