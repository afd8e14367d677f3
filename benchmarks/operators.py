"""What each script asks of a GPU without graphs: operators, uploads and waits. It counts them on a pretended one.

The networks and the numbers of steps and updates are the defaults. Batches are small, which changes no count.
"""

import argparse
import contextlib
import functools
import io
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import pretend_gpu, scripts
from cleanrl_utils import config
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.run import Run
from cleanrl_utils.system import markdown

FREE = ("aten::_unsafe_view", "aten::_local_scalar_dense")
VARIANTS: dict[str, dict[str, Any]] = {"ppo_procgen_lstm": {"layer_norm": True}}


class Operators(TorchDispatchMode):
    """Counts those that compute. Views, and an optimiser's reads of its own counters, launch nothing."""

    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        self.count += operator.namespace == "aten" and not is_view and operator.name() not in FREE
        return operator(*args, **kwargs or {})


def count(name: str, **settings: Any) -> dict[str, float]:
    """Medians: of operators in a call that acts and in a gradient step, and of uploads and waits in a vector step."""
    script, seen = scripts.load(name), defaultdict(list)
    capture, log_episodes = Accelerator.capture, Run.log_episodes

    def counting(accelerator: Accelerator, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(*inputs: Any) -> Any:
            steps = traffic["gradient steps"]
            with Operators() as operators:
                outputs = function(*inputs)
            steps = traffic["gradient steps"] - steps
            seen["update" if steps else "act"].append(operators.count / max(steps, 1))
            return outputs

        return capture(accelerator, counted)

    def note_step(run: Run, infos: Any) -> None:
        for kind in ("uploads", "waits"):
            seen[kind].append(traffic.pop(kind, 0))
        log_episodes(run, infos)

    if hasattr(script.Args, "buffer_size"):
        small = dict(total_timesteps=640, learning_starts=80, buffer_size=1000, batch_size=2, start_e=0, end_e=0)
    else:
        small = dict(total_timesteps=script.Args.num_steps, num_envs=1, num_minibatches=1, update_epochs=3)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        pretend_gpu.pretending() as traffic,
        mock.patch.object(Accelerator, "capture", counting),
        mock.patch.object(Run, "log_episodes", note_step),
        register_optimizer_step_post_hook(lambda *_: traffic.update(["gradient steps"])),
    ):
        script.train(script.Args(run_dir=folder, **small | settings))
    return {kind: statistics.median(values) for kind, values in seen.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=scripts.names(), default=scripts.names())
    torch.set_num_threads(1)
    rows = []
    for name in parser.parse_args().scripts:
        for settings in [{}, VARIANTS[name]] if name in VARIANTS else [{}]:
            counts = count(name, **settings)
            label = config.command_line([f"{name}.py"], settings)
            rows.append([label, *(f"{counts[kind]:,.0f}" for kind in ("act", "update", "uploads", "waits"))])
    print(markdown.table(["", "Operators to act", "Operators in an update", "Uploads", "Waits"], rows))


if __name__ == "__main__":
    main()
