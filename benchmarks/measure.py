"""Timing real processes, for the benchmarks."""

import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl_utils.system import machine

Marks = list[tuple[int, float]]  # a step, and the time at which its updates were done


def execute(arguments: list[object], checkout: Path) -> tuple[float, float]:
    """Run Python in `checkout`. Return the time it was started at, and its peak resident memory in GB."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.time()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=checkout, stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise RuntimeError(f"{arguments} failed:\n{printed[-3000:]}")
    for line in re.findall(r".*(?:without its CUDA graph|a step at a time).*", printed):  # its figure would mislead
        raise RuntimeError(line)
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
    style = ",.0f" if min(values) >= 10 else ",.2f"
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def hardware(device: str) -> str:
    cpu = "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1])
    gpu = f"{torch.cuda.get_device_name()}, " if device == "cuda" else ""
    return (
        f"{gpu}{machine.cores()} cores of {cpu} ({torch.backends.cpu.get_cpu_capability()}), torch {torch.__version__}"
    )
