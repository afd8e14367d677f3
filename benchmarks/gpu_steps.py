"""The steps of the GPU check. Each trains a script on its real game, and returns its finding or raises.

They apply to every script of `scripts.names()`. `python -m benchmarks.gpu_steps DEVICE NAME` runs one.
"""

import contextlib
import functools
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import pretend_gpu, scripts
from benchmarks.measure import check
from benchmarks.quick_fill import RECORDED_STEPS, Looping
from cleanrl_utils import distributed
from cleanrl_utils.accelerate import cuda_graphs
from cleanrl_utils.errors import Stopped
from cleanrl_utils.ring import FrameRing
from cleanrl_utils.run import Run
from cleanrl_utils.storage import _layout, _logs, _state
from cleanrl_utils.system._console import first_line

FINDING = "Finding: "
FASTEST = {"cuda_graphs": True, "compile": True, "precision": "bf16"}
JUDGED_FROM = 500_000  # steps, by which the published curves have clearly left random play


def train(script: ModuleType, args: Any) -> SimpleNamespace:
    """The run, its parts, and its weights at the start and at the end. No graph may have been given up."""
    seen, graphs = SimpleNamespace(), []
    enter, make_graphed = Run.make_network, cuda_graphs.Graphed

    def make_network(run: Run, envs: Any) -> Any:
        seen.run, seen.network = run, enter(run, envs)
        seen.first = flat_weights(seen.network)
        return seen.network

    def graphed(*inputs: Any) -> Any:
        graphs.append(make_graphed(*inputs))
        return graphs[-1]

    with (
        mock.patch.object(Run, "make_network", make_network),
        mock.patch.object(cuda_graphs, "Graphed", graphed),
        contextlib.suppress(Stopped),
    ):
        script.train(args)
    check(bool(graphs) == (args.cuda_graphs and args.cuda), "nothing was captured")
    for graph in graphs:
        check(not graph.cause, f"{graph.function.__name__} lost its graph: it {graph.cause}")
    seen.weights, seen.count = flat_weights(seen.network), vars(seen.run.count)
    seen.episodes = [row[:3] for row in _logs.read(seen.run.path / _layout.EPISODES).tolist()]
    return seen


def brief(script: ModuleType, folder: str, **settings: Any) -> SimpleNamespace:
    return train(script, scripts.brief(script, **{"run_dir": folder, "precision": "fp32"} | settings))


def flat_weights(network: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()]).cpu()


def compare(ours: SimpleNamespace, eager: SimpleNamespace, tolerance: float) -> str:
    """`tolerance` is a share of the distance that training moved the weights, so that doing nothing cannot pass."""
    error = float((ours.weights - eager.weights).norm() / (eager.weights - eager.first).norm())
    check(ours.count == eager.count, f"the counters are {ours.count}, and eager mode's {eager.count}")
    check(error <= tolerance, f"the weights differ from eager mode's by {error:.2g} of their change")
    difference = f"differ from eager mode's by {error:.2g} of their change" if error else "equal eager mode's"
    return f"after {ours.count['gradient_steps']} updates, the weights {difference}"


def graphs(script: ModuleType) -> str:
    return compare(brief(script, "graphs", cuda_graphs=True), brief(script, "eager"), 1e-3)


def same_seed(script: ModuleType) -> str:
    return compare(brief(script, "again"), brief(script, "eager"), 0)


def frames_on_the_host(script: ModuleType) -> str:
    with mock.patch.object(torch.cuda, "mem_get_info", lambda device: (0, 0)):
        ours = brief(script, "host", cuda_graphs=True)
    return compare(ours, brief(script, "eager"), 1e-3)


def one_rank(script: ModuleType) -> str:
    """Every exchange of a torchrun job, through NCCL on a GPU."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": "0", "WORLD_SIZE": "1"}
    with mock.patch.dict(os.environ, variables), mock.patch.object(distributed, "_is_alone", lambda: False):
        ours = brief(script, "rank")
    return compare(ours, brief(script, "eager"), 1e-3)


def resume(script: ModuleType) -> str:
    """With graphs as without; then on to the CPU and back, and through the final evaluation."""
    steps, ends = scripts.brief(script).total_timesteps, []
    for folder in ("graphs", "eager"):
        first = brief(script, folder, cuda_graphs=folder == "graphs")
        ends.append(brief(script, folder, cuda_graphs=folder == "graphs", total_timesteps=2 * steps))
    finding = compare(ends[0], ends[1], 1e-3)
    check(ends[1].count["gradient_steps"] > first.count["gradient_steps"], "the resumed run made no update")
    brief(script, "graphs", total_timesteps=steps * 9 // 4, cuda=False)
    last = brief(script, "graphs", total_timesteps=steps * 10 // 4, cuda_graphs=True, save_model=True)
    optimizers = [part for part in last.run._parts.now().values() if isinstance(part, torch.optim.Optimizer)]
    counted = {int(state["step"]) for state in optimizers[0].state.values()}
    check(
        counted == {last.count["gradient_steps"]}, f"the optimiser counts {counted} updates, and the run {last.count}"
    )
    return f"{finding}; it went on to the CPU, came back and was evaluated"


def rounding(script: ModuleType, **mode: Any) -> str:
    """Both runs get the same random actions as far as that can be, or one near-tie would send them apart."""
    from torch._inductor import config

    config.fallback_random = True
    settings = {"end_e": 1, "total_timesteps": 320}
    tolerance = 0.7 if mode.get("precision") == "bf16" else 0.5  # Adam turns a small gradient's sign into a whole step
    return compare(brief(script, "mode", **settings, **mode), brief(script, "eager", **settings), tolerance)


def full_buffer(script: ModuleType, size: int) -> str:
    """The buffer fills from a loop of real play, so each frame has a known value: that of one loop before."""
    make_envs = script.make_envs
    for fill, steps in ((size, size + 400), (0, size + 800)):
        args = script.Args(run_dir="full", cuda_graphs=True, buffer_size=size, learning_starts=size, end_e=1)
        args.total_timesteps = steps
        with mock.patch.object(script, "make_envs", lambda *inputs, fill=fill: Looping(make_envs(*inputs), fill)):
            run = train(script, args)
        (ring,) = (leaf for _, leaf in _state.leaves(_state.live(run.run._parts.now())) if isinstance(leaf, FrameRing))
        ids = np.random.default_rng(0).integers(2 * RECORDED_STEPS, size, 4096)
        frames, originals = ring[ids], ring[ids % RECORDED_STEPS + RECORDED_STEPS]
        check(ring.device == run.run.accelerator.device, "the frames are on the host")
        check(torch.equal(frames, originals) and frames.flatten(1).any(1).all(), "stored frames have changed")
        gigabytes, updates = ring.data.numel() / 1e9, run.count["gradient_steps"]
        del run, ring
    return f"{gigabytes:.1f} GB of frames on the device are right after a resume and {updates} updates"


def learning(script: ModuleType, is_rehearsal: bool) -> str:
    """The default game and settings in the fastest mode, which also compiles that for the benchmark."""
    if is_rehearsal:
        args, seconds = scripts.brief(script, run_dir="run", total_timesteps=10**6, cuda_graphs=True), 8
    else:
        settings = scripts.flags_of(script, total_timesteps=2 * 10**6, exploration_fraction=0.05, buffer_size=300_000)
        args, seconds = script.Args(run_dir="run", **settings, **FASTEST), 170
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM))
    timer.start()
    try:
        run = train(script, args)
    finally:
        timer.cancel()
    steps, scores = run.count["global_step"], np.array([score for _, score, _ in run.episodes])
    check(run.count["gradient_steps"], "it made no update")
    if len(scores) < 20:
        check(is_rehearsal, f"only {len(scores)} episodes ended in {steps:,} steps")
        return f"{steps:,} steps, too few to judge"
    early, late = scores[: len(scores) // 10], scores[-(len(scores) // 10) :]
    finding = f"{args.env_id}, {steps:,} steps: from {early.mean():.1f} to {late.mean():.1f} (first and last tenth)"
    noise = np.sqrt((early.var() + late.var()) / len(late))
    check(steps < JUDGED_FROM or late.mean() - early.mean() > 3 * noise, f"it did not learn ({finding})")
    return f"{finding}; too few steps to judge" if steps < JUDGED_FROM else finding


def steps(device: str) -> dict[str, Callable[[], str]]:
    """By name, the longest first."""
    kinds: dict[str, Callable[..., str]] = {
        "learning": functools.partial(learning, is_rehearsal=device == "cpu"),
        "compiled, with graphs": functools.partial(rounding, compile=True, cuda_graphs=True),
        "full buffer": functools.partial(full_buffer, size=10**6 if device == "cuda" else 10**5),
        "graphs": graphs,
        "resume": resume,
        "one rank": one_rank,
        "frames on the host": frames_on_the_host,
        "same seed": same_seed,
        "bf16": functools.partial(rounding, precision="bf16", cuda_graphs=True),
        "tf32": functools.partial(rounding, precision="tf32"),
        "compiled": functools.partial(rounding, compile=True),
    }
    if device == "cpu":
        del kinds["tf32"], kinds["compiled"]  # compiling is most of a rehearsal, and another step covers it
    return {
        f"{name}: {kind}": functools.partial(step, script)
        for kind, step in kinds.items()
        for name in scripts.names()
        if (script := scripts.load(name)) and (kind != "full buffer" or scripts.flags_of(script, buffer_size=0))
    }


def main() -> None:
    device, name = sys.argv[1:]
    step = steps(device)[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            with pretend_gpu.pretending() if device == "cpu" else contextlib.nullcontext():
                print(FINDING + step())
        except Exception as error:
            traceback.print_exc()
            sys.exit(f"{FINDING}{type(error).__name__}: {first_line(error)}")


if __name__ == "__main__":
    main()
