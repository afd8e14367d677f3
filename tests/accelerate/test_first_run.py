"""What a user with a GPU is told, and what is set for them. The GPU, its driver and `nvidia-smi` are made up."""

import functools
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import EVERY_SCRIPT, SCRIPTS, small_args, train

from cleanrl_utils import agent, cli, enjoy
from cleanrl_utils.accelerate import Accelerator, gpu
from cleanrl_utils.errors import UsageError
from cleanrl_utils.run import Run

pytestmark = pytest.mark.quick
CUDNN, MATMUL = torch.backends.cudnn, torch.backends.cuda.matmul


@pytest.fixture
def machine(monkeypatch):
    """`answer` is what nvidia-smi does, and `device` the vendor and class of what is on the bus."""

    def make(answer=None, build="13.0", device=("0x10de", "0x030200"), is_listed=False):
        Path("bus/0").mkdir(parents=True)
        for name, text in zip(("vendor", "class"), device, strict=True):
            Path("bus/0", name).write_text(f"{text}\n")
        if answer:
            Path("nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
            Path("nvidia-smi").chmod(0o755)
        monkeypatch.setattr(subprocess, "check_output", functools.partial(subprocess.check_output, env={"PATH": "."}))
        monkeypatch.setattr(gpu, "PCI_DEVICES", Path("bus"))
        monkeypatch.setattr(torch.version, "cuda", build)
        for name, value in {"is_available": is_listed, "device_count": 1, "set_device": None}.items():
            monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch, "set_num_threads", mock.Mock())
    with CUDNN.flags(enabled=True):
        yield make
    MATMUL.allow_tf32 = False


def notes(**flags):
    return Accelerator(SCRIPTS["dqn"].Args(**flags)).notes


@pytest.mark.parametrize(
    ("answer", "build", "words"),
    [
        ("echo 'NVIDIA A100, 535.104.05'", "13.0", "(CUDA 13.0) cannot use the GPU here (NVIDIA A100, 535.104.05)"),
        ("echo 'NVIDIA H100, 580.1'; echo 'Other, 580.1'", None, "(NVIDIA H100, 580.1); docs/gpu.md"),
        ("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18", "13.0", "no driver answers"),
        (None, "13.0", "no driver answers"),
    ],
)
def test_a_gpu_that_torch_does_not_list_gets_a_warning(answer, build, words, machine):
    machine(answer, build)
    (note,) = notes()
    assert note.startswith("warning: ") and words in note and not notes(cuda=False)


@pytest.mark.parametrize("device", [("0x8086", "0x030000"), ("0x10de", "0x020000")])
def test_a_machine_without_a_gpu_gets_no_warning_for_having_the_tools(device, machine):
    machine("echo 'NVIDIA-SMI has failed'; exit 9", device=device)
    assert notes() == ["No CUDA GPU was found, so training uses the CPU."]


def test_a_gpu_that_is_hidden_on_purpose_gets_no_warning(machine, monkeypatch):
    machine("echo 'NVIDIA H100, 580.1'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert notes() == ["No CUDA GPU was found, so training uses the CPU."]


def test_a_listed_gpu_for_which_torch_has_no_kernels_is_refused_before_anything_is_made(machine, monkeypatch):
    machine("echo 'Tesla V100, 580.1'", is_listed=True)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("CUDA error: no kernel image\nmore")))
    with pytest.raises(UsageError, match=r"Tesla V100, .* docs/gpu.md .* \(CUDA error: no kernel image\)$"):
        train("dqn", cuda=True)
    assert not Path("run").exists() and "V100" in gpu.verdict()


@pytest.mark.parametrize(
    ("flags", "note"),
    [({}, "try --cuda-graphs and --compile"), ({"compile": True, "cuda_graphs": True}, "may not repeat")],
)
def test_a_cuda_run_leaves_the_cores_to_the_environments_and_has_one_note(flags, note, machine, monkeypatch):
    machine(is_listed=True)
    monkeypatch.setattr(gpu, "_try_a_kernel", lambda device: "")
    (said,) = notes(precision="fp32", **flags)
    assert note in said and Accelerator(small_args("dqn", cuda=True, precision="fp32")).threads == 1


@pytest.mark.parametrize(
    ("flags", "tf32"),
    [({}, True), ({"precision": "fp32", "torch_deterministic": False}, False), ({"cuda": False}, False)],
)
def test_enjoy_computes_on_a_gpu_as_the_run_did(flags, tf32, machine, monkeypatch):
    machine()
    train("ppo_gym", save_model=True, **{"cuda": True} | flags)
    make_agent = agent.Agent
    monkeypatch.setattr(agent, "Agent", lambda *inputs: make_agent(*inputs[:2], "cpu", inputs[3]))
    monkeypatch.setattr(enjoy, "torch", mock.Mock())  # whose GPU is available
    deterministic = flags.get("torch_deterministic", True)
    CUDNN.allow_tf32, MATMUL.allow_tf32, CUDNN.deterministic = not tf32, not tf32, not deterministic
    enjoy.enjoy(enjoy.Args(run_dir="run"))
    assert (CUDNN.allow_tf32, MATMUL.allow_tf32, CUDNN.deterministic) == (tf32, tf32, deterministic)


@EVERY_SCRIPT
def test_running_out_of_memory_is_one_line_that_names_the_script_s_own_flags(algorithm, monkeypatch, capsys):
    paragraph = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 8 GiB of which\nmore"
    monkeypatch.setattr(Run, "make_envs", mock.Mock(side_effect=torch.OutOfMemoryError(paragraph)))
    with pytest.raises(SystemExit, match="1"):
        cli.run(lambda: train(algorithm))
    (line,) = capsys.readouterr().err.splitlines()
    cause, advice = line.split("; ")
    assert cause == "error: out of memory (CUDA out of memory. Tried to allocate 2.00 GiB)"
    own = {word.strip("-,").replace("-", "_") for word in advice.split() if word.startswith("--")}
    assert own and own <= vars(small_args(algorithm)).keys()
