"""The steps of the GPU check, in their order. Each trains a script for real, and returns its finding or raises.

They apply to every script of `scripts.names()`. `python -m benchmarks.gpu_steps DEVICE NAME` runs one, in this folder.
"""

import contextlib
import importlib.util
import json
import os
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks import measure, pretend_gpu, scripts, speed
from cleanrl_utils import benchmark, distributed
from cleanrl_utils.accelerate import cuda_graphs, gpu
from cleanrl_utils.errors import Stopped
from cleanrl_utils.ring import FrameRing
from cleanrl_utils.run import Run
from cleanrl_utils.storage import checkpoint, csv_logs, layout
from cleanrl_utils.system import machine
from cleanrl_utils.system.console import first_line

FINDING = "Finding: "
NOT_JUDGED, INTERRUPTED = 77, 130  # exit codes
FASTEST = {"cuda_graphs": True, "compile": True, "precision": "bf16"}
JUDGED_FROM = 1_000_000  # steps, by which the published curves have clearly left random play
SAME = 1e-5  # the tolerance between runs with the same kernels
FIRST = ["dqn", "ppo", "pqn"]  # whose speed matters most


class Step(NamedTuple):
    name: str
    run: Callable[[], str]
    limit: float  # seconds
    is_timing: bool = False  # its figure is held against nothing, so it never passes


class NotJudged(Exception):
    """The step found no fault, and could not have found one."""


def train(script: ModuleType, args: Any, captured: bool = True) -> SimpleNamespace:
    """The run, its parts, and its weights at the start and at the end. No shortcut may have been given up.

    Without `captured`, a run with graphs keeps its optimiser's options, which change the rounding, and makes none.
    """
    seen, graphs = SimpleNamespace(), []
    enter, make_graphed = Run.make_network, cuda_graphs.Graphed

    def make_network(run: Run, envs: Any) -> Any:
        seen.run, seen.network = run, enter(run, envs)
        seen.first = flat_weights(seen.network)
        return seen.network

    def graphed(function: Any, device: torch.device) -> Any:
        graphs.append(make_graphed(function, device))
        return graphs[-1] if captured else lambda *inputs: function(*gpu.upload_all(inputs, device))

    with mock.patch.object(Run, "make_network", make_network), mock.patch.object(cuda_graphs, "Graphed", graphed):
        try:
            script.train(args)
        except Stopped as stop:
            if stop.exit_code != 128 + signal.SIGUSR1:  # which is how `learning` ends a run
                raise
    assert bool(graphs) == (args.cuda_graphs and args.cuda), "nothing was captured"
    for graph in graphs:
        assert not graph.cause, f"{graph.function.__name__} lost its graph: it {graph.cause}"
    if hasattr(seen.network, "lstm"):
        assert seen.network.lstm.fused == args.cuda, "cuDNN's LSTM gives other results than the script's cell"
    seen.weights, seen.count = flat_weights(seen.network), vars(seen.run.count)
    seen.episodes = [row[:3] for row in csv_logs.read(seen.run.path / layout.EPISODES).tolist()]
    return seen


def brief(script: ModuleType, folder: str, captured: bool = True, **settings: Any) -> SimpleNamespace:
    return train(script, scripts.brief(script, **{"run_dir": folder, "precision": "fp32"} | settings), captured)


def uncaptured(script: ModuleType, **settings: Any) -> SimpleNamespace:
    return brief(script, "eager", captured=False, cuda_graphs=True, **settings)


def timed(algorithm: str, flags: list[str], is_peer: bool = False, windows: int = 0) -> str:
    if is_peer and not importlib.util.find_spec("stable_baselines3"):
        raise NotJudged("it is not installed")
    contender, work = speed.Contender(algorithm, flags, is_peer), speed.workload(algorithm, "cuda")
    contender.run(replace(work, windows=windows or work.windows), "cuda")
    shares = f"; {' / '.join(speed.PHASES)}: {contender.split}" if contender.split else ""
    return f"{measure.spread(contender.rates)} steps/s{shares}"


def many_runs(algorithm: str) -> str:
    """A real sweep, with a worker for each core up to eight."""
    workers, work = min(8, machine.cores()), speed.workload(algorithm, "cuda")
    name, *flags = map(str, speed.our_command(work) + work.flags)
    command = shlex.join([sys.executable, str(scripts.ROOT / name), *flags])
    game = scripts.load(speed.SCRIPTS[algorithm]).Args.env_id
    benchmark.sweep(["--env-ids", game, "--num-seeds", str(workers), "--workers", str(workers), "--command", command])
    marks = (measure.logged_marks(path.parent) for path in Path("runs/sweep").glob(f"*/{layout.SUMMARY}"))
    rates = [statistics.median(measure.rates(run, work.warm_until)) for run in marks]
    finding = f"{len(rates)} at once make {sum(rates):,.0f} steps/s in eager mode, and each {measure.spread(rates)}"
    assert len(rates) == workers and min(rates) > max(rates) / 2, f"some were starved: {finding}"
    return finding


def flat_weights(network: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()]).cpu()


def compare(ours: SimpleNamespace, eager: SimpleNamespace, tolerance: float) -> str:
    """`tolerance` is a share of the distance that training moved the weights, so that doing nothing cannot pass."""
    error = float((ours.weights - eager.weights).norm() / (eager.weights - eager.first).norm())
    assert ours.count == eager.count, f"the counters are {ours.count}, and eager mode's {eager.count}"
    assert error <= tolerance, f"the weights differ from eager mode's by {error:.2g} of their change"
    difference = f"differ from eager mode's by {error:.2g} of their change" if error else "equal eager mode's"
    return f"after {ours.count['gradient_steps']} updates, the weights {difference}"


def graphs(script: ModuleType) -> str:
    return compare(brief(script, "graphs", cuda_graphs=True), uncaptured(script), SAME)


def same_seed(script: ModuleType) -> str:
    return compare(brief(script, "again"), brief(script, "eager"), 0)


def frames_on_the_host(script: ModuleType) -> str:
    with (
        mock.patch.object(machine, "workers_on_this_gpu", lambda: 200),  # so that its share has no room for frames
        mock.patch.object(gpu, "say") as said,
    ):
        ours = brief(script, "host", cuda_graphs=True)
    if not said.called:
        raise NotJudged("it moved no frames to the host")
    return compare(ours, uncaptured(script), SAME)


def one_rank(script: ModuleType) -> str:
    """Every exchange of a torchrun job, through NCCL on a GPU."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": "0", "WORLD_SIZE": "1"}
    with mock.patch.dict(os.environ, variables), mock.patch.object(distributed, "is_alone", lambda: False):
        ours = brief(script, "rank")
    return compare(ours, brief(script, "eager"), SAME)


def resume(script: ModuleType) -> str:
    """With graphs as without; then on to the CPU and back, and through the final evaluation and `enjoy`."""
    steps, ends = scripts.brief(script).total_timesteps, []
    for folder in ("graphs", "eager"):
        first = brief(script, folder, folder == "graphs", cuda_graphs=True)
        ends.append(brief(script, folder, folder == "graphs", cuda_graphs=True, total_timesteps=2 * steps))
    finding = compare(ends[0], ends[1], SAME)
    assert ends[1].count["gradient_steps"] > first.count["gradient_steps"], "the resumed run made no update"
    brief(script, "graphs", total_timesteps=steps * 9 // 4, cuda=False)
    last = brief(script, "graphs", total_timesteps=steps * 10 // 4, cuda_graphs=True, save_model=True)
    optimizers = [part for part in last.run.parts.now().values() if isinstance(part, torch.optim.Optimizer)]
    counted = {int(state["step"]) for state in optimizers[0].state.values()}
    expected = last.count.get("updates_since_reset", last.count["gradient_steps"])
    assert counted == {expected}, f"the optimiser counts {counted} updates, and the run {last.count}"
    subprocess.run([sys.executable, "-m", "cleanrl_utils.enjoy", "--run-dir", "graphs", "--json", "e.json"], check=True)
    again, own = json.loads(Path("e.json").read_text()), last.run.summary["evaluation"]
    assert (again["returns"], again["lengths"]) == (own["returns"], own["lengths"]), "enjoy played other episodes"
    return f"{finding}; it went on to the CPU and came back, and enjoy repeated its evaluation"


def rounding(script: ModuleType, **mode: Any) -> str:
    """Both runs get the same random actions as far as that can be, or one near-tie would send them apart."""
    importlib.import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
    settings: dict[str, Any] = {"end_e": 1, "total_timesteps": 320}
    tolerance = 0.7 if mode.get("precision") == "bf16" else 0.5  # Adam turns a small gradient's sign into a whole step
    return compare(brief(script, "mode", **settings, **mode), brief(script, "eager", **settings), tolerance)


def full_buffer(size: int, device: torch.device) -> str:
    """A buffer of DQN's size, far beyond 32-bit offsets, is filled and checkpointed. Each frame follows from its id."""

    def frames(ids: np.ndarray) -> np.ndarray:
        return np.broadcast_to((ids % 251).astype(np.uint8)[:, None, None], (len(ids), 84, 84))

    ring, store = FrameRing(size, (84, 84), device), checkpoint.Checkpoint(Path("checkpoint"))
    if ring.device != device:
        raise NotJudged("the frames did not fit on the GPU")
    for ids in np.arange(size + 5000).reshape(-1, 1000):
        ring.append(frames(ids))
    store.save({"parts": {"frames": ring}})
    ring.data.zero_()
    store.load(checkpoint.read_state(store.folder) or {}, {"frames": ring})
    ids = np.random.default_rng(0).integers(ring.oldest, ring.count, 4096)
    assert np.array_equal(ring[ids].cpu().numpy(), frames(ids)), "stored frames have changed"
    return f"{ring.data.numel() / 1e9:.1f} GB of frames on the device are right after a resume"


def learning(script: ModuleType, is_rehearsal: bool, **mode: Any) -> str:
    """The script's defaults, for as far as they get in the time."""
    if is_rehearsal:
        args, seconds = scripts.brief(script, run_dir="run", total_timesteps=10**6, **mode), 2
    else:
        args, seconds = script.Args(run_dir="run", **mode), 170
    timer, evaluate_if_due = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGUSR1)), Run.evaluate_if_due

    def start_timer(run: Run) -> None:
        if not timer.ident and (run.count.gradient_steps or not is_rehearsal):
            timer.start()
        evaluate_if_due(run)

    try:
        with mock.patch.object(Run, "evaluate_if_due", start_timer):
            run = train(script, args)
    finally:
        timer.cancel()
    steps = run.count["global_step"]
    is_long = steps >= min(JUDGED_FROM, 0.99 * args.total_timesteps)
    return judge_learning([score for _, score, _ in run.episodes], f"{args.env_id}, {steps:,} steps", is_long)


def judge_learning(scores: list[float], run: str, is_long: bool) -> str:
    """It has learned if the last tenth of its episodes is four standard errors above the first."""
    tenth = len(scores) // 10
    if tenth < 20:
        assert not is_long, f"{run}, and only {len(scores)} episodes"
        raise NotJudged(f"{run}, and only {len(scores)} episodes")
    early, late = np.array(scores[:tenth]), np.array(scores[-tenth:])
    finding = f"{run}, from {early.mean():.1f} to {late.mean():.1f}"
    if late.mean() - early.mean() <= 4 * np.sqrt((early.var() + late.var()) / tenth):
        assert not is_long, f"it did not learn: {finding}"
        raise NotJudged(finding)
    return finding


def tests() -> str:
    words = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/accelerate/test_cuda.py"]
    result = subprocess.run([sys.executable, *words], cwd=scripts.ROOT, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    finding = result.stdout.strip().rpartition("\n")[2]
    assert result.returncode == 0, finding
    return finding


def stages(device: str) -> list[list[Step]]:
    """In order of value. The steps of a stage run side by side, so whatever is timed has a stage of its own."""

    def of_each_script(kind: str, function: Any, limit: int, **settings: Any) -> list[Step]:
        return [
            Step(f"{name}.py: {kind}", partial(function, scripts.load(name), **settings), limit)
            for name in scripts.names()
        ]

    is_rehearsal = device == "cpu"
    buffer = (10**4, pretend_gpu.DEVICE) if is_rehearsal else (10**6, torch.device("cuda", 0))
    checks = [
        *of_each_script("graphs equal eager", graphs, 120),
        *of_each_script("resume and enjoy", resume, 150),
        *of_each_script("same seed", same_seed, 120),
        Step("tests/accelerate/test_cuda.py", tests, 200),
        *of_each_script("bf16", rounding, 120, precision="bf16", cuda_graphs=True),
        *of_each_script("frames on the host", frames_on_the_host, 120),
        *of_each_script("one rank", one_rank, 120),
        Step("a full buffer", partial(full_buffer, *buffer), 200),
    ]
    learns = of_each_script("learning at the defaults", learning, 240, is_rehearsal=is_rehearsal)
    if is_rehearsal:  # a mock GPU has no speed, tf32 or compiled kernels
        return [learns, checks]

    speeds, compiling, fastest = [], [], []
    for name in dict.fromkeys([*FIRST, *speed.SCRIPTS]):
        speeds.append([Step(f"{name}: speed, eager", partial(timed, name, []), 90, True)])
        speeds.append([Step(f"{name}: speed, graphs", partial(timed, name, speed.GRAPHS), 90, True)])
        if name in speed.PEERS:
            speeds.append([Step(f"{name}: speed, Stable-Baselines3", partial(timed, name, [], is_peer=True), 90, True)])
        # So that the timed run finds its kernels in torch's cache.
        compiling.append(Step(f"{name}: compiling", partial(timed, name, speed.FASTEST, windows=1), 240))
        fastest.append([Step(f"{name}: speed, all fast modes", partial(timed, name, speed.FASTEST), 150, True)])
    sweeps = [[Step(f"{name}: many runs", partial(many_runs, name), 180)] for name in ("der", "ppo_gym")]
    checks += of_each_script("tf32", rounding, 120, precision="tf32")
    checks[:0] = of_each_script("compiled", rounding, 200, compile=True, cuda_graphs=True)  # the longest
    learns_fast = of_each_script("learning in all fast modes", learning, 280, is_rehearsal=False, **FASTEST)
    return [checks, *speeds, compiling, *fastest, learns, *sweeps, learns_fast]


def main() -> None:
    device, name = sys.argv[1:]
    (step,) = (step for stage in stages(device) for step in stage if step.name == name)
    try:
        with pretend_gpu.pretending() if device == "cpu" else contextlib.nullcontext():
            print(FINDING + step.run())
    except NotJudged as reason:
        print(f"{FINDING}{reason}")
        sys.exit(NOT_JUDGED)
    except (Stopped, KeyboardInterrupt):
        sys.exit(INTERRUPTED)
    except Exception as error:
        traceback.print_exc()
        sys.exit(f"{FINDING}{type(error).__name__}: {first_line(error)}")


if __name__ == "__main__":
    main()
