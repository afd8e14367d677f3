"""Setting up a GPU, and saying why one that is here cannot be used."""

import os
import subprocess
from pathlib import Path

import torch

from cleanrl_utils import distributed
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system.console import first_line

# torch's builds, by CUDA version: the oldest driver, and the lowest and highest compute capability.
_BUILDS = {"13.0": (580, 7.5, 99), "12.6": (525, 5, 9.9)}
_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
_BUS = Path("/sys/bus/pci/devices")
_FREE_IT = "see that CUDA_VISIBLE_DEVICES names it, and that other programs leave it room"


def set_up(device: torch.device, precision: str, deterministic: bool) -> None:
    gpus = torch.cuda.device_count()
    require(distributed.local_size() <= gpus, f"more ranks than the {gpus} GPUs here; lower --nproc-per-node")
    if failure := _failure(device):
        raise UsageError(f"{_diagnosis() or 'torch cannot use the GPU'}. --no-cuda trains on the CPU. ({failure})")
    require(
        precision != "bf16" or torch.cuda.is_bf16_supported(including_emulation=False),
        "--precision bf16 needs an Ampere GPU or later; use fp32",
    )
    set_arithmetic(precision, deterministic)


def set_arithmetic(precision: str, deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without which cuDNN's LSTM may not repeat
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"


def verdict() -> str:
    """What a run with --cuda will find here."""
    if torch.cuda.is_available() and not _failure(torch.device("cuda", 0)):
        return f"Runs will use the {torch.cuda.get_device_name(0)}."
    if diagnosis := _diagnosis():
        return f"warning: {diagnosis}. Until then only the CPU can train, which is far slower."
    return "No CUDA GPU was found, so training uses the CPU."


def _failure(device: torch.device) -> str:
    """torch lists a GPU even if it has no kernels for it, so one is tried."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return first_line(error)
    return ""


def _diagnosis() -> str:
    """For a torch that has no working GPU: the one that is here, if any, and the cure."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return ""
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=30).stdout
        name, driver, capability = answer.partition("\n")[0].rsplit(", ", 2)
        version, level = int(driver.partition(".")[0]), float(capability)
    except (OSError, subprocess.SubprocessError, ValueError):
        ids = ((path / "vendor").read_text().strip() + (path / "class").read_text()[:4] for path in _BUS.glob("*"))
        if "0x10de0x03" not in ids:  # NVIDIA's, and a display controller
            return ""
        return "an NVIDIA GPU is here, but no driver answers; install one and reboot, or give the container a GPU"
    fitting = [cuda for cuda, (oldest, low, high) in _BUILDS.items() if version >= oldest and low <= level <= high]
    cure = "update the driver to 580 or later"
    if fitting:
        cure = f"install torch's build for CUDA {fitting[0]}, as docs/install.md says"
    if torch.version.cuda in fitting:
        cure = _FREE_IT
    elif torch.version.cuda and torch.version.cuda not in _BUILDS:  # which may fit too
        cure = f"{_FREE_IT}; or else {cure}"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
    return f"this torch, built for {build}, cannot use the {name} with driver {driver}; {cure}"
